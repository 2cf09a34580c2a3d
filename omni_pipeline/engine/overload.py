"""What live input loses on a host that is too slow: first its pictures, then whole frames."""

from __future__ import annotations

import math
from typing import Literal

from omni_pipeline.events import Dropped
from omni_pipeline.runtime.run import Run

Verdict = Literal["whole", "sound", "nothing"]


class Gate:
    """Keeps the input that is inside the engine, up to the last of its speech, within `max_lag` seconds."""

    def __init__(self, run: Run, frame_s: float, max_lag: float) -> None:
        self._run = run
        self._frame_ms = 1000 * frame_s
        self._most = math.ceil(max_lag / frame_s)
        self._next_due_ms = 0.0
        self._pictured = -1  # the latest frame that went in with pictures

    def admit(self, frame: int, pictures: bool) -> Verdict:
        """How much of this frame may go in. One that comes ahead of real time may wait until it is due."""
        run, now = self._run, self._run.timeline.now()
        due = max(now, self._next_due_ms) if run.backlog() else now
        self._next_due_ms = due + self._frame_ms
        run.sleep_until(due, lambda: self._keeps_up(pictures))
        if self._keeps_up(pictures):
            if pictures:
                self._pictured = frame
            return "whole"
        return "sound" if len(run.backlog()) < self._most else "nothing"

    def _keeps_up(self, pictures: bool) -> bool:
        """Pictures never queue for their encoder: a few of them would fill the engine before any could be dropped."""
        encoding = pictures and self._pictured in self._run.backlog(first_stages=True)
        return not encoding and len(self._run.backlog()) <= self._most // 2


def overload_notice(event: Dropped) -> str:
    lost = "some of the sound is dropped, and never heard" if event.samples else "pictures are dropped"
    return f"this host is too slow for live input, so {lost}"
