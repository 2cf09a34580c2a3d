"""The input audio buffer, and the turns that `lite`'s detector finds in it, whichever engine answers."""

from __future__ import annotations

from collections import deque
from fractions import Fraction
from typing import NamedTuple

import numpy as np
import soxr

from omni_pipeline import Frame, OmniError
from omni_pipeline.events import INPUT_RATE, Floats
from omni_pipeline.lite.turns import STEP, Began, SpeechDetector, SpeechModel, Utterances
from omni_pipeline.media.framing import Framer
from omni_pipeline.media.length import check_length
from omni_pipeline.server.media import LONGEST_MESSAGE_S
from omni_pipeline.server.openai.common import PCM_RATE

RULES = {"type": "server_vad", "threshold": 0.5, "prefix_padding_ms": 320, "silence_duration_ms": 640}  # `Utterances`'
_LEAD_STEPS = 20  # kept while nobody talks: the padding, and the speech that it takes to be sure


class TurnEdge(NamedTuple):
    ms: int  # since the session's first sample
    sound: Floats | None  # None where speech starts, and the whole turn where it stops


class Listener:
    def __init__(self) -> None:
        self._detector = SpeechDetector(SpeechModel(threads=1))
        self._received = 0  # samples at `PCM_RATE`
        self.clear()

    def clear(self) -> None:
        self._resampler = soxr.ResampleStream(PCM_RATE, INPUT_RATE, 1)
        self._framer = Framer(STEP)
        self._utterances = Utterances()
        self._steps: deque[Floats] = deque()
        self._emptied = self._received  # where the buffer begins
        self._position = self._received * INPUT_RATE // PCM_RATE  # where `_steps` ends

    def add(self, pcm: Floats, *, detect: bool) -> list[TurnEdge]:
        held = 0 if detect else self._received - self._emptied
        check_length(Fraction(held + len(pcm), PCM_RATE), LONGEST_MESSAGE_S, "the input audio buffer")
        self._received += len(pcm)
        edges = []
        for frame in self._framer.add(Frame(self._resampler.resample_chunk(pcm))):
            self._steps.append(frame.sound)
            self._position += STEP
            if detect:
                edges += self._detect(frame.sound)
        if detect:
            self._emptied = self._received - len(self._steps) * STEP * PCM_RATE // INPUT_RATE
        return edges

    def take(self) -> Floats:
        """All that the buffer holds. It is empty afterwards."""
        tail = Frame(self._resampler.resample_chunk(np.empty(0, np.float32), last=True))
        steps = [*self._steps, *(frame.sound for frame in (*self._framer.add(tail), *self._framer.flush()))]
        self.clear()
        if not steps:
            raise OmniError("the input audio buffer is empty")
        return np.concatenate(steps)

    def _detect(self, step: Floats) -> list[TurnEdge]:
        found = list(self._utterances.add(step, self._detector(step)))
        if len(self._steps) * STEP >= LONGEST_MESSAGE_S * INPUT_RATE:
            found += self._utterances.finish()
        edges = []
        for each in found:
            if isinstance(each, Began):
                edges.append(TurnEdge((self._position - len(self._steps) * STEP) * 1000 // INPUT_RATE, None))
            elif each.ends_turn:
                edges.append(TurnEdge(self._position * 1000 // INPUT_RATE, np.concatenate(self._steps)))
                self._steps.clear()
        while not self._utterances.talking and len(self._steps) > _LEAD_STEPS:
            self._steps.popleft()
        return edges
