"""Notices a stage that is stuck in its own code. Time spent waiting on a queue never counts."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from omni_pipeline.errors import OmniError, StalledError

TICK_S = 0.25
# A deadlock or a silent device leaves the thread asleep. One that computes may only be slow: an 8B model on a CPU.
ASLEEP_S, COMPUTING_S = 10, 300


@dataclass
class _Watched:
    frame: Callable[[], int]
    seconds: float = 0.0
    asleep_s: float = 0.0
    cpu_s: float = -1.0
    stall: StalledError | None = None


class Pulse:
    """A worker's thread says when each step begins, and another thread counts the time."""

    def __init__(self, stage: str, cpu_clock: Callable[[], float], timeout_s: float | None = None) -> None:
        self._stage = stage
        self._cpu_clock = cpu_clock
        self._most_asleep_s = timeout_s or ASLEEP_S
        self._most_s = timeout_s or COMPUTING_S
        self._step: _Watched | None = None

    @property
    def stall(self) -> StalledError | None:
        """Set from when the running step is given up until it returns, if it ever does."""
        step = self._step
        return step.stall if step else None

    def begin(self, frame: Callable[[], int]) -> None:
        """`frame` is asked only at a stall, because a step may begin by taking the next input."""
        self._step = _Watched(frame)

    def rest(self) -> None:
        self._step = None

    def tick(self, seconds: float = TICK_S) -> None:
        """Ticks are counted in place of a clock, so that a suspended process does not wake up stalled."""
        step = self._step
        if step is None or step.stall:
            return
        cpu_s = self._cpu_clock()
        step.seconds += seconds
        step.asleep_s = step.asleep_s + seconds if cpu_s == step.cpu_s else 0.0
        step.cpu_s = cpu_s
        for spent, limit in ((step.seconds, self._most_s), (step.asleep_s, self._most_asleep_s)):
            if spent >= limit:
                step.stall = no_progress(self._stage, step.frame(), limit)


def no_progress(stage: str, frame: int, seconds: float) -> StalledError:
    return StalledError(stage, frame, OmniError(f"no progress in {seconds:g} s; --stall-timeout allows more"))


def cpu_clock(thread: threading.Thread) -> Callable[[], float]:
    """Where the system cannot tell, the thread always seems to compute."""
    if not hasattr(time, "pthread_getcpuclockid"):
        return time.perf_counter
    clock = time.pthread_getcpuclockid(thread.ident or 0)
    return lambda: time.clock_gettime(clock)
