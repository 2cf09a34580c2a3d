"""`tune`'s time: what is left, what a run costs, and what a search would need."""

from __future__ import annotations

import math
import subprocess
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from statistics import median
from time import monotonic

from omni_pipeline.errors import OmniError

_STARTING_RUNS = 2
_HEADROOM = 1.25  # of a suggested budget, since runs vary


class Budget:
    def __init__(self, seconds: int, repeats: int) -> None:
        self._seconds = seconds
        self._began = monotonic()
        self._run_times: list[float] = []
        self._confirming_runs = 2 * repeats
        self._least_runs = _STARTING_RUNS + 1 + self._confirming_runs

    def __str__(self) -> str:
        return f"[{monotonic() - self._began:{len(str(self._seconds))}.0f} of {self._seconds} s]"

    @property
    def left_s(self) -> float:
        return self._began + self._seconds - monotonic()

    @contextmanager
    def timing_a_run(self) -> Iterator[None]:
        began = monotonic()  # before the alarm is set, so that a run which sets it off is always refused
        with nullcontext() if self._run_times else self._watching_the_first_run():
            yield
        self._run_times.append(monotonic() - began)

    @contextmanager
    def _watching_the_first_run(self) -> Iterator[None]:
        """Say that the budget is too small as soon as that is certain, which is before the run ends."""
        text = f"--budget {self._seconds} is too small for {self._least_runs} runs; timing this one to say what will do"
        alarm = threading.Timer(self._seconds / self._least_runs, print, [text], {"flush": True})
        alarm.start()
        try:
            yield
        except subprocess.TimeoutExpired:
            raise OmniError(
                f"one run takes over the whole budget, and one change takes {self._least_runs} runs to try and confirm:"
                f" pass --budget with more than {self._least_runs * max(self._seconds, 1)}, or a shorter --input"
            ) from None
        finally:
            alarm.cancel()

    def require_one_change(self, changes: int) -> None:
        """Refuse a search that could keep nothing."""
        run_s = median(self._run_times)
        if self._least_runs * run_s > self._seconds:
            raise OmniError(
                f"a run takes {run_s:.0f} s with its loading, and one change takes {self._least_runs} runs to try and"
                f" confirm: pass --budget {self.needed_for(1)}, or about {self.needed_for(changes)} for all {changes}"
            )

    def fits_another_change(self) -> bool:
        """Whether one could still be tried, and confirmed if it looks better."""
        return (1 + self._confirming_runs) * median(self._run_times) <= self.left_s

    def needed_for(self, changes: int) -> int:
        """The seconds in which so many changes can be tried, and the last of them confirmed."""
        runs = max(_STARTING_RUNS, len(self._run_times) - changes) + changes + self._confirming_runs
        return math.ceil(_HEADROOM * runs * median(self._run_times))
