"""The input audio buffer, and the turns that Silero's detector finds in it by the client's rules."""

from __future__ import annotations

from collections import deque
from fractions import Fraction
from typing import NamedTuple

import numpy as np
import soxr

from omni_pipeline import Frame
from omni_pipeline.events import INPUT_RATE, Floats
from omni_pipeline.lite.turns import STEP, SpeechDetector, SpeechModel
from omni_pipeline.media.framing import Framer
from omni_pipeline.media.length import check_length
from omni_pipeline.server.media import LONGEST_MESSAGE_S
from omni_pipeline.server.openai.errors import ApiError
from omni_pipeline.server.openai.realtime.config import Detection
from omni_pipeline.server.openai.sound import PCM_RATE

_STEP_MS = 1000 * STEP // INPUT_RATE
_CONFIRM = 7  # steps of speech, before it counts as talking; a cough or a click stays under it
_FALSE_START = 6  # steps of silence, after which speech that was never confirmed is forgotten
_EASING = 0.7  # of the threshold, for speech that is under way
_LEAST_COMMIT_MS = 100
_NO_SOUND: Floats = np.empty(0, np.float32)


class TurnEdge(NamedTuple):
    ms: int  # since the session's first sample
    sound: Floats | None  # None where speech starts, and the whole turn where it stops


class Listener:
    def __init__(self) -> None:
        self._detector = SpeechDetector(SpeechModel(threads=1))
        self._rate = PCM_RATE
        self._received_s = Fraction()
        self.clear()

    @property
    def now_ms(self) -> int:
        return int(self._received_s * 1000)

    @property
    def talking(self) -> bool:
        return self._speech >= _CONFIRM

    def clear(self) -> None:
        self._resampler = soxr.ResampleStream(self._rate, INPUT_RATE, 1)
        self._framer = Framer(STEP)
        self._steps: deque[Floats] = deque()
        self._position_ms = self._received_s * 1000  # where `_steps` ends
        self._speech = 0  # steps of it in this turn
        self._silence = 0  # steps since the last of them

    def add(self, samples: Floats, rate: int, rules: Detection | None) -> tuple[Floats, list[TurnEdge]]:
        """Return the new sound as the engine takes it, and where turns begin and end in it."""
        held_s = 0 if rules else self._received_s - self._start_ms / 1000
        check_length(held_s + Fraction(len(samples), rate), LONGEST_MESSAGE_S, "the input audio buffer")
        if rate != self._rate:
            self._rate = rate
            self._resampler = soxr.ResampleStream(rate, INPUT_RATE, 1)
        self._received_s += Fraction(len(samples), rate)
        steps = [frame.sound for frame in self._framer.add(Frame(self._resampler.resample_chunk(samples)))]
        edges = []
        for step in steps:
            self._steps.append(step)
            self._position_ms += _STEP_MS
            if rules and (edge := self._detect(step, rules)):
                edges.append(edge)
        return np.concatenate([_NO_SOUND, *steps]), edges

    def held(self) -> Floats:
        return np.concatenate([_NO_SOUND, *self._steps])

    def take(self) -> Floats:
        """All that the buffer holds. It is empty afterwards."""
        ms = int(self._received_s * 1000 - self._start_ms)
        if ms < _LEAST_COMMIT_MS:
            raise ApiError(
                f"the input audio buffer is empty or too small: it has {ms} ms, and a commit needs {_LEAST_COMMIT_MS}",
                "input_audio_buffer_commit_empty",
            )
        tail = Frame(self._resampler.resample_chunk(_NO_SOUND, last=True))
        steps = [*self._steps, *(frame.sound for frame in (*self._framer.add(tail), *self._framer.flush()))]
        self.clear()
        return np.concatenate(steps)

    @property
    def _start_ms(self) -> Fraction:
        return self._position_ms - len(self._steps) * _STEP_MS

    def _detect(self, step: Floats, rules: Detection) -> TurnEdge | None:
        threshold = rules.threshold * (_EASING if self.talking and not self._silence else 1)
        if self._detector(step) > threshold:
            self._speech += 1
            self._silence = 0
            if self._speech == _CONFIRM:
                return TurnEdge(int(self._start_ms), None)
        else:
            self._silence += 1
        if not self.talking:
            if not self._speech or self._silence >= _FALSE_START:
                self._speech = 0
                while len(self._steps) * _STEP_MS > rules.prefix_padding_ms:
                    self._steps.popleft()
            return None
        paused = self._silence * _STEP_MS >= max(rules.silence_ms, 1)
        if not paused and len(self._steps) * STEP < LONGEST_MESSAGE_S * INPUT_RATE:
            return None
        turn = self.held()
        self._steps.clear()
        self._speech = 0
        return TurnEdge(int(self._position_ms), turn)
