"""A module's thread, which serves every conversation's stage of that module."""

from __future__ import annotations

import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any, TypeVar

from omni_pipeline.runtime.batch import Call, answer_calls
from omni_pipeline.runtime.task import Task
from omni_pipeline.runtime.watchdog import TICK_S, Pulse, cpu_clock

Result = TypeVar("Result")


class Worker:
    """Advances each task that is ready. When all of them wait for the module, it computes their calls as one batch.

    Where it must choose, the conversation that will run out of speech soonest goes first.
    """

    def __init__(self, name: str, stall_s: float | None) -> None:
        self.batches: Counter[int] = Counter()  # how many it has computed of each size
        self._changed = threading.Condition()  # guards the next three
        self._chores: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self._ready: dict[Task, float] = {}  # with the time at which each became so, in seconds
        self._stopping = False
        self._calls: dict[Task, tuple[Call, float]] = {}  # likewise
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
            self._ready[task] = time.perf_counter()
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
                self._take_turn()
            elif self._calls:
                self._compute_batch()
            else:
                return
            self.pulse.rest()

    def _take_turn(self) -> None:
        with self._changed:
            task = _most_urgent(self._ready)
            del self._ready[task]
        if task.run.over:
            task.close()
        else:
            self._advance(task)

    def _advance(self, task: Task, answered: Sequence[Task] = ()) -> None:
        with self._serving([task], answered):
            call = task.advance()
        if call:
            self._calls[task] = call, time.perf_counter()

    def _compute_batch(self) -> None:
        for task in [task for task in self._calls if task.run.over]:  # its seat may be another conversation's by now
            del self._calls[task]
            task.close()
        if not self._calls:
            return
        first = _most_urgent({task: since for task, (_, since) in self._calls.items()})
        leading, _ = self._calls[first]
        tasks = [task for task, (call, _) in self._calls.items() if task is first or call.can_join(leading)]
        calls = [self._calls.pop(task)[0] for task in tasks]
        with self._serving(tasks):
            answer_calls(calls)
        self.batches[len(calls)] += 1
        while tasks:  # even one that has just ended, so that a fault in its answer cannot stay in its seat
            self._advance(tasks.pop(0), answered=tasks)

    @contextmanager
    def _serving(self, tasks: Sequence[Task], answered: Sequence[Task] = ()) -> Iterator[None]:
        """Work for these tasks, under the watchdog. Every other task that could have gone on was passed over."""
        first = tasks[0]
        self.pulse.begin(lambda: first.frame)
        began = time.perf_counter()
        yield
        ended = time.perf_counter()
        with self._changed:
            waiting_since = dict.fromkeys([*self._calls, *answered], began) | self._ready
        for task, since in waiting_since.items():
            if task not in tasks:
                task.passed_over_ms += 1000 * max(ended - max(since, began), 0)


def _most_urgent(waiting_since: Mapping[Task, float]) -> Task:
    now = time.perf_counter()
    return min(waiting_since, key=lambda task: task.run.slack_ms(1000 * (now - waiting_since[task])))


def _do(chore: Callable[[], Result], future: Future[Result]) -> None:
    try:
        future.set_result(chore())
    except BaseException as error:
        future.set_exception(error)
