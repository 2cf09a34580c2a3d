"""The workers, which outlive any one conversation, and the seats that conversations take."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from typing import TypeVar

from omni_pipeline.errors import BusyError, OmniError, StageError, StalledError
from omni_pipeline.runtime.run import Run
from omni_pipeline.runtime.stage import Module, Node
from omni_pipeline.runtime.task import Task
from omni_pipeline.runtime.timeline import Timeline
from omni_pipeline.runtime.watchdog import TICK_S
from omni_pipeline.runtime.worker import Worker

Result = TypeVar("Result")


class Pipeline:
    """Loads each module once on a worker of its own. A conversation has the same seat in every module."""

    def __init__(
        self, nodes: Sequence[Node], event_queue: int = 64, stall_s: float | None = None, seats: int = 1
    ) -> None:
        self.nodes = tuple(nodes)
        self.modules: dict[str, Module] = {}
        self._event_queue = event_queue
        self._stall_s = stall_s
        self._workers: dict[str, Worker] = {}
        self._lock = threading.Lock()  # guards the next two
        self._seats: list[Run | None] = [None] * seats  # each one's latest conversation
        self.closing = False
        self._closed = threading.Event()

    @property
    def stall(self) -> StalledError | None:
        """Why no conversation can start, while a module is stuck."""
        for worker in list(self._workers.values()):
            if stall := worker.pulse.stall:
                return stall
        return None

    def seats_taken(self) -> int:
        return sum(run is not None and not run.over for run in self._seats)

    def batches(self) -> dict[str, dict[int, int]]:
        """For each module, how many batches it has computed of each size."""
        return {name: dict(worker.batches) for name, worker in self._workers.items()}

    def open(self, progress: Callable[[str], None] = lambda _: None) -> None:
        # One at a time, and all loading before any computing: ggml-cann is unsafe otherwise.
        try:
            for node in self.nodes:
                progress(f"loading {node.name}")
                self._workers[node.name] = Worker(node.name, self._stall_s)
                self._on_worker(node, node.placement.pin)
                self.modules[node.name] = self._on_worker(node, partial(node.load, node.placement))
                return_freed_memory()
            for node in self.nodes:
                progress(f"warming up {node.name}")
                self._on_worker(node, self.modules[node.name].warm_up)
        except Exception:
            self.close()
            raise
        threading.Thread(target=self._watch, name="omni-watchdog", daemon=True).start()

    def free_seat(self) -> int:
        """The lowest, so that those in use are neighbours. If no conversation can start, this raises the reason."""
        if self.closing:
            raise OmniError("the engine is closed")
        if stall := self.stall:
            raise stall
        for seat, run in enumerate(self._seats):
            if run is None or run.over:
                return seat
        held = "one conversation" if len(self._seats) == 1 else f"{len(self._seats)} conversations"
        raise BusyError(f"the engine holds {held} at a time: close one first, or raise `conversations`")

    def start(self, opening: object, timeline: Timeline, patience_ms: float = 0) -> Run:
        """Take a free seat, and have each module make its stage from `opening`."""
        with self._lock:
            seat = self.free_seat()
            run = self._seats[seat] = Run(self.nodes, timeline, self._event_queue, patience_ms)
            for node in self.nodes:
                worker = self._workers[node.name]
                worker.resume(Task(run, node, partial(self.modules[node.name].new_stage, opening, seat), worker.resume))
        return run

    def close(self) -> None:
        """Let the running steps finish, then close the modules one by one. A stuck one is left behind."""
        with self._lock:
            if self.closing:
                return
            self.closing = True
        self._stop_runs()
        for worker in self._workers.values():
            idle = worker.submit(lambda: None)
            while not wait([idle], TICK_S).done and not worker.pulse.stall:
                pass
        closings: list[Future[None]] = []
        for name, worker in self._workers.items():
            if name in self.modules:
                closings.append(worker.submit(self.modules.pop(name).close))
            worker.stop()
        self._closed.set()
        for closing in closings:
            if closing.done():
                closing.result()

    def _stop_runs(self, error: OmniError | None = None) -> None:
        for run in self._seats:
            if run:
                run.stop(error)

    def _watch(self) -> None:
        """It runs once the modules are warm: a load may rightly wait for a compiler or for another process."""
        while not self._closed.wait(TICK_S):
            for worker in self._workers.values():
                with suppress(OSError):  # its thread has just ended, and its clock with it
                    worker.pulse.tick()
            if stall := self.stall:
                self._stop_runs(stall)

    def _on_worker(self, node: Node, chore: Callable[[], Result]) -> Result:
        future = self._workers[node.name].submit(chore)
        if error := future.exception():
            raise error if isinstance(error, OmniError) else StageError(node.name, 0, error)
        return future.result()


def return_freed_memory() -> None:
    """glibc keeps what a loader has freed between its weights: most of a gigabyte at the real dimensions."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
