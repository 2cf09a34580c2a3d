"""Finds the user's utterances in the sound: Silero's detector, and the rules of turn-taking over it."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from dataclasses import dataclass
from importlib.metadata import distribution

import numpy as np

from omni_pipeline.events import INPUT_RATE, Floats
from omni_pipeline.llm.sampling import finite
from omni_pipeline.runtime.stage import Lap

STEP = 512  # samples: 32 ms. The counts below are in steps.
_CONFIRM = 7  # of speech, before it counts as talking; a cough or a click stays under it
_PAUSE = 20  # of silence that ends a turn
_FALSE_START = 6  # of silence, after which speech that was never confirmed is forgotten
_LEAD = 10  # kept before the speech
_TRAIL = 6  # and after it
_LONGEST = 875  # 28 s, since Whisper takes 30
_LONGEST_EARLY = 250  # 8 s
_ON = 0.5  # the probability at which speech begins
_OFF = 0.35  # and under which it stops
_STEPS_IN_A_LAP = 100  # of a clip. Live conversations are heard between its laps

_CONTEXT = 64  # samples that the detector sees again with each step
_LEVEL = 0.3  # the peak that quiet input is raised to
_MOST_GAIN = 100.0
_PEAK_DECAY = 0.5 ** (STEP / INPUT_RATE / 10)  # halves in 10 s


class SpeechModel:
    """Silero's network. It holds no state, so any number of streams may share it, from any threads."""

    def __init__(self, threads: int) -> None:
        from omni_pipeline.backends.builtin.onnx_graph import open_session

        # Importing the package would set torch's thread count, so only its model file is used.
        file = distribution("silero-vad").locate_file("silero_vad/data/silero_vad_16k_op15.onnx")
        self._session = open_session(str(file), threads)

    def __call__(self, window: Floats, state: Floats) -> tuple[float, Floats]:
        """The probability of speech, and the next state."""
        feed = {"input": window[None], "state": state, "sr": np.array(INPUT_RATE)}
        probability, state = self._session.run(None, feed)
        return float(finite(probability, "the speech detector's output")[0, 0]), state


class SpeechDetector:
    """Gives the probability that each step of one stream holds speech. Quiet input is raised first."""

    def __init__(self, model: SpeechModel) -> None:
        self._model = model
        self._state: Floats = np.zeros((2, 1, 128), np.float32)
        self._before: Floats = np.zeros(_CONTEXT, np.float32)
        self._peak = 0.0

    def __call__(self, step: Floats) -> float:
        window = np.concatenate([self._before, step])
        self._before = step[-_CONTEXT:]
        self._peak = max(self._peak * _PEAK_DECAY, float(np.abs(step).max()), _LEVEL / _MOST_GAIN)
        gain = np.float32(max(_LEVEL / self._peak, 1))
        probability, self._state = self._model(window * gain, self._state)
        return probability


@dataclass(frozen=True)
class Began:
    """The user is talking."""


@dataclass(frozen=True)
class Said:
    samples: Floats
    ends_turn: bool  # false for the pieces of a turn that is too long to transcribe at once


def spoken_pieces(model: SpeechModel, samples: Floats) -> Generator[Lap, None, list[Floats]]:
    """The speech of a whole clip, in as few pieces as Whisper can take. It makes words up if given silence."""
    detector = SpeechDetector(model)
    utterances = Utterances()
    found: list[Began | Said] = []
    for count, step in enumerate(np.pad(samples, (0, -len(samples) % STEP)).reshape(-1, STEP), 1):
        found += utterances.add(step, detector(step))
        if count % _STEPS_IN_A_LAP == 0:
            yield Lap("clip")
    found += utterances.finish()
    pieces: list[Floats] = []
    for speech in (each.samples for each in found if isinstance(each, Said)):
        if pieces and len(pieces[-1]) + len(speech) <= _LONGEST * STEP:
            pieces[-1] = np.concatenate([pieces[-1], speech])
        else:
            pieces.append(speech)
    return pieces


class Utterances:
    """Cuts one stream into what was said, from each step's probability of speech."""

    def __init__(self) -> None:
        self._steps: list[Floats] = []
        self._scores: list[float] = []
        self._speech = 0  # steps of it in this utterance
        self._silence = 0  # steps since the last of them

    @property
    def talking(self) -> bool:
        return self._speech >= _CONFIRM

    @property
    def voiced(self) -> bool:
        """Whether the user is talking, and not pausing."""
        return self.talking and not self._silence

    def add(self, step: Floats, probability: float, may_begin: bool = True) -> Iterator[Began | Said]:
        """Unless it `may_begin`, speech is not taken for talking yet, and only the last of it is kept."""
        self._steps.append(step)
        self._scores.append(probability)
        threshold = _OFF if self.talking and not self._silence else _ON
        if probability >= threshold:
            self._speech += 1
            self._silence = 0
            if self._speech == _CONFIRM and not may_begin:
                self._speech -= 1
                self._take(max(len(self._steps) - _LEAD, 0))
            elif self._speech == _CONFIRM:
                yield Began()
        else:
            self._silence += 1
        if not self.talking and (not self._speech or self._silence >= _FALSE_START):
            self._speech = 0
            self._take(max(len(self._steps) - _LEAD, 0))
        elif self._silence >= _PAUSE:
            yield from self.finish()
        elif len(self._steps) >= _LONGEST:
            late = _LONGEST * 3 // 4
            quietest = late + int(np.argmin(self._scores[late:-_PAUSE]))
            yield Said(self._take(quietest), ends_turn=False)

    def early(self) -> Floats | None:
        """Once in a pause: what `finish` will give if the pause lasts. A long turn has too many pauses for that."""
        if self.talking and self._silence == _TRAIL + 1 and len(self._steps) <= _LONGEST_EARLY:
            return np.concatenate(self._steps[:-1])
        return None

    def finish(self) -> Iterator[Said]:
        if self.talking:
            yield Said(self._take(len(self._steps) - max(self._silence - _TRAIL, 0)), ends_turn=True)
        self._speech = 0

    def _take(self, count: int) -> Floats:
        taken = self._steps[:count]
        del self._steps[:count], self._scores[:count]
        return np.concatenate(taken) if taken else np.empty(0, np.float32)
