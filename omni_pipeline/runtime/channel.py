"""The bounded queue between two stages."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class Channel(Generic[T]):
    """A queue with one consumer and a lane for each producer. Its `Run` does the locking and the waiting.

    An item holds its place until the consumer calls `done`, and a producer waits for room *after*
    it has put its item. So at depth 1 producer and consumer never work at the same time.
    """

    def __init__(self, depth: int, lanes: int = 1) -> None:
        self._depth = depth
        self._lanes: list[deque[T]] = [deque() for _ in range(lanes)]
        self._taken: list[T] = []

    def __len__(self) -> int:
        """Items that wait or are being worked on, in the fullest lane."""
        return max(map(len, self._lanes)) + bool(self._taken)

    def items(self) -> list[T]:
        """Those of every lane, and those being worked on."""
        return [item for lane in (self._taken, *self._lanes) for item in lane]

    def has_room(self, lane: int = 0) -> bool:
        return len(self._lanes[lane]) + bool(self._taken) < self._depth

    def put(self, item: T, lane: int = 0) -> None:
        self._lanes[lane].append(item)

    def can_take(self) -> bool:
        return all(self._lanes)

    def take(self) -> list[T]:
        """One item from every lane."""
        self._taken = [lane.popleft() for lane in self._lanes]
        return self._taken

    def done(self) -> None:
        self._taken = []

    def discard(self, unwanted: Callable[[T], bool]) -> None:
        self._lanes = [deque(item for item in lane if not unwanted(item)) for lane in self._lanes]
