"""Holds speech back until it is nearly due. The Demo's pages play all that they have, even after the user cuts in."""

from __future__ import annotations

import asyncio
import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace

from omni_pipeline import Speech
from omni_pipeline.server.live import Update

# With the 0.2 s by which those pages delay a turn, at most 0.9 s is left to play.
_LEAD_S = 0.5
_PIECE_S = 0.2
_LOOK_S = 0.02


class Pacer:
    """A client whose input runs ahead of real time is not listening live, and gets its speech ahead by as much."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._held: deque[Update] = deque()
        self._has_speech = asyncio.Event()
        self._played_at = 0.0  # when the client will have played all that it has been sent
        self._input_due: float | None = None  # when the latest input would have come in real time

    def note_input(self, seconds: float) -> None:
        self._input_due = self._clock() if self._input_due is None else self._input_due + seconds

    def put(self, update: Update) -> None:
        """Hold an update of speech. Its first piece keeps its times."""
        speech = update.event
        assert isinstance(speech, Speech)
        size = round(_PIECE_S * speech.rate)
        for start in range(0, max(len(speech.samples), 1), size):
            is_last = start + size >= len(speech.samples)
            piece = replace(speech, samples=speech.samples[start : start + size], final=speech.final and is_last)
            self._held.append(Update(piece) if start else replace(update, event=piece))
        self._has_speech.set()

    def clear(self) -> None:
        self._held.clear()
        self._played_at = 0.0

    def take(self) -> Update | None:
        """The next piece, if it is due."""
        now = self._clock()
        if not self._held or self._played_at > max(now, self._input_due or now) + _LEAD_S:
            return None
        update = self._held.popleft()
        assert isinstance(update.event, Speech)
        self._played_at = max(self._played_at, now) + len(update.event.samples) / update.event.rate
        return update

    async def wait(self) -> Update:
        while (update := self.take()) is None:
            if self._held:
                await asyncio.sleep(_LOOK_S)
            else:
                self._has_speech.clear()
                await self._has_speech.wait()
        return update
