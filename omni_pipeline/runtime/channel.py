"""The bounded queue between two stages."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class Closed(Exception):  # noqa: N818 - a signal, like StopIteration
    """The conversation is over, so the caller should stop waiting."""


class Channel(Generic[T]):
    """A queue with one consumer and a lane for each producer; `get` takes one item from every lane.

    An item holds its place until the consumer calls `done`, and a producer waits for room *after*
    it has put its item. So at depth 1 producer and consumer never work at the same time.
    """

    def __init__(self, depth: int, lanes: int = 1) -> None:
        self._depth = depth
        self._lanes: list[deque[T]] = [deque() for _ in range(lanes)]
        self._taken: list[T] = []
        self._closed = False
        self._changed = threading.Condition()

    def __len__(self) -> int:
        """Items that wait or are being worked on, in the fullest lane."""
        with self._changed:
            return max(map(len, self._lanes)) + bool(self._taken)

    def items(self) -> list[T]:
        """Those of every lane, and those being worked on."""
        with self._changed:
            return [item for lane in (self._taken, *self._lanes) for item in lane]

    def put(self, item: T, lane: int = 0) -> None:
        with self._changed:
            self._wait(lambda: True)
            self._lanes[lane].append(item)
            self._changed.notify_all()

    def wait_for_room(self, lane: int = 0, give_up: Callable[[], bool] = lambda: False) -> bool:
        """Return whether the caller had to wait. `give_up` is asked again after each `discard`."""
        with self._changed:
            return self._wait(lambda: len(self._lanes[lane]) + bool(self._taken) < self._depth or give_up())

    def wait_until_idle(self) -> None:
        with self._changed:
            self._wait(lambda: not len(self))

    def get(self) -> list[T]:
        with self._changed:
            self._wait(lambda: all(self._lanes))
            self._taken = [lane.popleft() for lane in self._lanes]
            return self._taken

    def done(self) -> None:
        with self._changed:
            self._taken = []
            self._changed.notify_all()

    def discard(self, unwanted: Callable[[T], bool]) -> None:
        with self._changed:
            self._lanes = [deque(item for item in lane if not unwanted(item)) for lane in self._lanes]
            self._changed.notify_all()

    def close(self) -> None:
        """Make every wait, now or later, raise `Closed`."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def leftovers(self) -> list[T]:
        """Take whatever a closed channel still holds."""
        with self._changed:
            items = [item for lane in self._lanes for item in lane]
            self._lanes = [deque() for _ in self._lanes]
            return items

    def _wait(self, ready: Callable[[], bool]) -> bool:
        waited = not ready()
        self._changed.wait_for(lambda: self._closed or ready())
        if self._closed:
            raise Closed
        return waited
