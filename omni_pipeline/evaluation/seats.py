"""Keeps every seat of an engine at work."""

from __future__ import annotations

import queue
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import TypeVar

from omni_pipeline import Engine

Job = TypeVar("Job")
Result = TypeVar("Result")


def in_every_seat(
    engine: Engine, jobs: Iterable[Job], work: Callable[[Job], Iterator[Result]]
) -> Generator[Result, None, None]:
    """The jobs' results as they come. `work` runs on a thread for each seat, and may hold one chat at a time.

    Once the caller stops reading, no more jobs start. Closing the engine ends those that are running.
    """
    waiting = deque(jobs)
    results = queue.SimpleQueue[tuple[Result] | Exception | None]()

    def serve() -> None:
        try:
            while job := _take(waiting):
                for result in work(*job):
                    results.put((result,))
        except Exception as error:
            results.put(error)
        finally:
            results.put(None)

    busy = engine.usage()["seats"]
    for seat in range(busy):
        threading.Thread(target=serve, name=f"omni-evaluate-{seat}", daemon=True).start()
    try:
        while busy:
            outcome = results.get()
            if engine.stall:  # every later item would fail for the same reason
                raise engine.stall
            if isinstance(outcome, Exception):
                raise outcome
            if outcome is None:
                busy -= 1
            else:
                yield from outcome
    finally:
        waiting.clear()


def _take(waiting: deque[Job]) -> tuple[Job] | None:
    try:
        return (waiting.popleft(),)
    except IndexError:
        return None
