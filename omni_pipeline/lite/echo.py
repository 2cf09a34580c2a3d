"""Tells the user's voice from what is left of the reply's own, when that comes back through the microphone."""

from __future__ import annotations

from collections import deque

import numpy as np

from omni_pipeline.events import INPUT_RATE, Floats
from omni_pipeline.lite.turns import STEP

_FLOOR = 0.25  # of the user's own level: 12 dB under it
_KNOCK = 6  # steps: a sound as short as this, and twice as loud as all the rest, is not the voice
_RECENT = 7  # steps
_LOUD = 4  # of those must be over the floor
_LINGERS = 3 * INPUT_RATE // 2 // STEP  # steps after the reply: a client plays late, and a room rings
_FADE = 0.7  # of the user's level at each turn, so that one quiet "mm-hmm" does not lower it much


class EchoGuard:
    """While a reply plays, only a voice about as loud as the user's earlier turns may stop it.

    The speech detector raises quiet input, so it would take even an echo canceller's residue for talking.
    """

    def __init__(self) -> None:
        self._user = 0.0
        self._recent: deque[float] = deque(maxlen=_RECENT)
        self._guarding = 0  # for this many more steps

    def learn(self, utterance: Floats) -> None:
        levels = np.sqrt(np.square(utterance.reshape(-1, STEP)).mean(1))
        knock = min(_KNOCK, len(levels) // 5)  # a turn of one word is hardly longer than a knock
        levels = levels[levels <= 2 * np.sort(levels)[-knock - 1]]
        spoken = levels[levels >= _FLOOR * levels.max()]  # or pauses would lower the level, and let more echo in
        self._user = max(float(np.percentile(spoken, 90)), _FADE * self._user)

    def admits(self, step: Floats, *, playing: bool) -> bool:
        """Whether speech in this step may be the user's."""
        self._recent.append(float(np.sqrt(np.square(step).mean())))
        self._guarding = _LINGERS if playing else max(self._guarding - 1, 0)
        return not self._guarding or sum(level >= _FLOOR * self._user for level in self._recent) >= _LOUD
