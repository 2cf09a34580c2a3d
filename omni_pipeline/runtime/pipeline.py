"""The stages' threads, which outlive any one conversation."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue

from omni_pipeline.errors import OmniError, StageError
from omni_pipeline.runtime.run import Run
from omni_pipeline.runtime.stage import Node
from omni_pipeline.runtime.timeline import Timeline


class _StageThread:
    """Runs calls in order. A daemon, unlike an executor's thread, so that native code cannot hold up an exit."""

    def __init__(self, name: str) -> None:
        self._calls: SimpleQueue[tuple[Callable[[], None], Future[None]] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name=f"omni-{name}", daemon=True)
        self._thread.start()

    def call(self, function: Callable[[], None]) -> Future[None]:
        future: Future[None] = Future()
        self._calls.put((function, future))
        return future

    def stop(self) -> None:
        self._calls.put(None)
        self._thread.join()

    def _serve(self) -> None:
        for function, future in iter(self._calls.get, None):
            try:
                function()
            except BaseException as error:
                future.set_exception(error)
            else:
                future.set_result(None)


def _return_freed_memory() -> None:
    """glibc keeps what a loader has freed between its weights: most of a gigabyte at the real dimensions."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


class Pipeline:
    """Loads each stage once on a thread of its own, then serves one `Run` at a time."""

    def __init__(self, nodes: Sequence[Node], event_queue: int = 64) -> None:
        self.nodes = tuple(nodes)
        self._event_queue = event_queue
        self._threads: dict[str, _StageThread] = {}
        self._run: Run | None = None

    def open(self, progress: Callable[[str], None] = lambda _: None) -> None:
        # One at a time, and all loading before any computing: ggml-cann is unsafe otherwise.
        try:
            for node in self.nodes:
                progress(f"loading {node.name}")
                self._threads[node.name] = _StageThread(node.name)
                self._call(node, node.placement.pin)
                self._call(node, partial(node.stage.open, node.placement))
                _return_freed_memory()
            for node in self.nodes:
                progress(f"warming up {node.name}")
                self._call(node, node.stage.warm_up)
        except Exception:
            self.close()
            raise

    def start(self, timeline: Timeline) -> Run:
        """Reset every stage and begin a conversation."""
        if not self._threads:
            raise OmniError("the engine is closed")
        if self._run and not self._run.over:
            raise OmniError("the engine holds one conversation at a time: close the running one first")
        for node in self.nodes:
            self._call(node, node.stage.reset)
        self._run = Run(self.nodes, timeline, self._event_queue)
        for node in self.nodes:
            self._threads[node.name].call(partial(self._run.serve, node))
        return self._run

    def close(self) -> None:
        """Wait for the running steps, then close each stage on its own thread."""
        if self._run:
            self._run.stop()
        threads, self._threads = self._threads, {}
        closing = [threads[node.name].call(node.stage.close) for node in self.nodes if node.name in threads]
        for thread in threads.values():
            thread.stop()
        for future in closing:
            future.result()

    def _call(self, node: Node, function: Callable[[], None]) -> None:
        error = self._threads[node.name].call(function).exception()
        if error:
            raise error if isinstance(error, OmniError) else StageError(node.name, 0, error)
