"""A module's thread, which serves every conversation's stage of that module."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from omni_pipeline.runtime.batch import Call, answer_calls
from omni_pipeline.runtime.task import Task
from omni_pipeline.runtime.watchdog import TICK_S, Pulse, cpu_clock

Result = TypeVar("Result")


class Worker:
    """Advances each task that is ready. When all of them wait for the module, it computes their calls as one batch."""

    def __init__(self, name: str, stall_s: float | None) -> None:
        self._changed = threading.Condition()  # guards the next three
        self._chores: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self._ready: deque[Task] = deque()
        self._stopping = False
        self._calls: dict[Task, Call] = {}
        # A daemon, unlike an executor's thread, so that native code cannot hold up an exit.
        self._thread = threading.Thread(target=self._serve, name=f"omni-{name}", daemon=True)
        self._thread.start()
        self.pulse = Pulse(name, cpu_clock(self._thread), stall_s)

    def submit(self, chore: Callable[[], Result]) -> Future[Result]:
        """Run something that is no conversation's on this thread, such as loading or closing the module."""
        future: Future[Result] = Future()
        with self._changed:
            self._chores.append((chore, future))
            self._changed.notify_all()
        return future

    def resume(self, task: Task) -> None:
        with self._changed:
            self._ready.append(task)
            self._changed.notify_all()

    def stop(self) -> None:
        """Wait for the work so far, unless it is stuck. The thread then ends when that work returns."""
        with self._changed:
            self._stopping = True
            self._changed.notify_all()
        while self._thread.is_alive() and not self.pulse.stall:
            self._thread.join(TICK_S)

    def _serve(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._chores or self._ready or self._calls or self._stopping)
            if self._chores:
                _do(*self._chores.popleft())
            elif self._ready:
                self._take_turn(self._ready.popleft())
            elif self._calls:
                self._compute_batch()
            else:
                return
            self.pulse.rest()

    def _take_turn(self, task: Task) -> None:
        if task.run.over:
            task.close()
        else:
            self._advance(task)

    def _advance(self, task: Task) -> None:
        self.pulse.begin(task.frame)
        if call := task.advance():
            self._calls[task] = call

    def _compute_batch(self) -> None:
        for task in [task for task in self._calls if task.run.over]:  # its seat may be another conversation's by now
            del self._calls[task]
            task.close()
        if not self._calls:
            return
        first = next(iter(self._calls))
        tasks = [task for task, call in self._calls.items() if call.compute == self._calls[first].compute]
        self.pulse.begin(first.frame)
        answer_calls([self._calls.pop(task) for task in tasks])
        for task in tasks:  # even one that has just ended, so that a fault in its answer cannot stay in its seat
            self._advance(task)


def _do(chore: Callable[[], Result], future: Future[Result]) -> None:
    try:
        future.set_result(chore())
    except BaseException as error:
        future.set_exception(error)
