"""The one record of where a conversation's time goes. Every report is a view of it."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

Kind = Literal["wait", "compute", "batch", "blocked"]


@dataclass(frozen=True)
class Span:
    """A stretch of one stage's time on one frame, in milliseconds since the first frame was pushed.

    `wait` runs from an item's entry into the stage's queue until the stage takes it. `compute` is
    the stage's own code. `batch` is time within an item while the worker served other conversations.
    `blocked` is time spent waiting for room in the next queue.
    """

    stage: str
    kind: Kind
    frame: int
    start_ms: float
    end_ms: float
    # What closed a span of compute: a lap's name, a "result", the item's "end", or the input's end ("flushed").
    label: str = ""
    # Of a wait: the other frames that were left in the queue. Of a lap: what it counted, such as the TTS's codes.
    count: int = 0

    @property
    def ms(self) -> float:
        return self.end_ms - self.start_ms


Observer = Callable[[Span], None]


class Timeline:
    """A clock, and the observer that spans go to. It keeps none, so its memory does not grow."""

    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self._clock = clock
        self._zero = clock()
        self._observer: Observer | None = None

    def start(self, observer: Observer | None) -> None:
        """Set the clock to zero. `observer` is called on the stages' threads, so it must be quick."""
        self._zero = self._clock()
        self._observer = observer

    def now(self) -> float:
        return (self._clock() - self._zero) * 1000

    def record(
        self,
        stage: str,
        kind: Kind,
        frame: int,
        start_ms: float,
        label: str = "",
        end_ms: float | None = None,
        count: int = 0,
    ) -> None:
        """Record a span, which by default ends now."""
        if self._observer:
            self._observer(Span(stage, kind, frame, start_ms, self.now() if end_ms is None else end_ms, label, count))
