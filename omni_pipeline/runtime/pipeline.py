"""The stages' threads, which outlive any one conversation."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from queue import SimpleQueue

from omni_pipeline.errors import OmniError, StageError, StalledError
from omni_pipeline.runtime.run import Run
from omni_pipeline.runtime.stage import Node
from omni_pipeline.runtime.timeline import Timeline
from omni_pipeline.runtime.watchdog import TICK_S, Pulse, cpu_clock


class _StageThread:
    """Runs calls in order. A daemon, unlike an executor's thread, so that native code cannot hold up an exit."""

    def __init__(self, name: str, stall_s: float | None) -> None:
        self._calls: SimpleQueue[tuple[Callable[[], None], Future[None]] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name=f"omni-{name}", daemon=True)
        self._thread.start()
        self.pulse = Pulse(name, cpu_clock(self._thread), stall_s)

    def call(self, function: Callable[[], None]) -> Future[None]:
        future: Future[None] = Future()
        self._calls.put((function, future))
        return future

    def stop(self) -> None:
        """Wait for the calls so far, unless one is stuck. The thread then ends when that one returns."""
        self._calls.put(None)
        while self._thread.is_alive() and not self.pulse.stall:
            self._thread.join(TICK_S)

    def _serve(self) -> None:
        for function, future in iter(self._calls.get, None):
            try:
                function()
            except BaseException as error:
                future.set_exception(error)
            else:
                future.set_result(None)
            self.pulse.rest()


def _return_freed_memory() -> None:
    """glibc keeps what a loader has freed between its weights: most of a gigabyte at the real dimensions."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


class Pipeline:
    """Loads each stage once on a thread of its own, then serves one `Run` at a time."""

    def __init__(self, nodes: Sequence[Node], event_queue: int = 64, stall_s: float | None = None) -> None:
        self.nodes = tuple(nodes)
        self._event_queue, self._stall_s = event_queue, stall_s
        self._threads: dict[str, _StageThread] = {}
        self._run: Run | None = None
        self._closed = threading.Event()

    @property
    def stall(self) -> StalledError | None:
        """Why no conversation can start, while a stage is stuck."""
        return next(filter(None, (thread.pulse.stall for thread in list(self._threads.values()))), None)

    def open(self, progress: Callable[[str], None] = lambda _: None) -> None:
        # One at a time, and all loading before any computing: ggml-cann is unsafe otherwise.
        try:
            for node in self.nodes:
                progress(f"loading {node.name}")
                self._threads[node.name] = _StageThread(node.name, self._stall_s)
                self._call(node, node.placement.pin)
                self._call(node, partial(node.stage.open, node.placement))
                _return_freed_memory()
            for node in self.nodes:
                progress(f"warming up {node.name}")
                self._call(node, node.stage.warm_up)
        except Exception:
            self.close()
            raise
        pulses = [thread.pulse for thread in self._threads.values()]
        threading.Thread(target=self._watch, args=(pulses,), name="omni-watchdog", daemon=True).start()

    def start(self, timeline: Timeline) -> Run:
        """Reset every stage and begin a conversation."""
        if not self._threads:
            raise OmniError("the engine is closed")
        if self._run and not self._run.over:
            raise OmniError("the engine holds one conversation at a time: close the running one first")
        for node in self.nodes:
            self._call(node, partial(self._reset, node))
        self._run = Run(self.nodes, timeline, self._event_queue)
        for node in self.nodes:
            thread = self._threads[node.name]
            thread.call(partial(self._run.serve, node, thread.pulse))
        return self._run

    def close(self) -> None:
        """Wait for the running steps, then close each stage on its own thread. A stuck one is left behind."""
        if self._run:
            self._run.stop()
        threads, self._threads = self._threads, {}
        closing = [threads[node.name].call(node.stage.close) for node in self.nodes if node.name in threads]
        for thread in threads.values():
            thread.stop()
        self._closed.set()
        for future in filter(Future.done, closing):
            future.result()

    def _watch(self, pulses: list[Pulse]) -> None:
        """It runs once the stages are warm: a load may rightly wait for a compiler or for another process."""
        while not self._closed.wait(TICK_S):
            for pulse in pulses:
                with suppress(OSError):  # its thread has just ended, and its clock with it
                    pulse.tick()
            run = self._run
            if run and (stall := self.stall):
                run.stop(stall)

    def _reset(self, node: Node) -> None:
        self._threads[node.name].pulse.begin(0)
        node.stage.reset()

    def _call(self, node: Node, function: Callable[[], None]) -> None:
        future = self._threads[node.name].call(function)
        while not wait([future], TICK_S).done:
            if stall := self.stall:
                raise stall
        if error := future.exception():
            raise error if isinstance(error, OmniError) else StageError(node.name, 0, error)
