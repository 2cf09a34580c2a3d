"""Token2Wav's streaming rules: which codes make a window, and how the vocoder's windows join."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from omni_pipeline.events import Floats
from omni_pipeline.minicpm.bundle import MEL_BINS
from omni_pipeline.minicpm.interfaces import Vocoder

OUTPUT_RATE = 24_000
FRAME_SAMPLES = 480
HARMONICS = 9
SILENCE_CODE = 4218
LOOK_AHEAD = 3
WINDOW_CODES = 28
TAIL_FRAMES = 8
TAIL_SAMPLES = TAIL_FRAMES * FRAME_SAMPLES

_SHORTEST_WINDOW = 8  # fewer codes give too few frames to fill the vocoder's tails
_FADE = np.hamming(2 * TAIL_SAMPLES).astype(np.float32)


def mel_frames(codes: int, final: bool) -> int:
    return 2 * (codes if final else codes - LOOK_AHEAD)


class CodeBuffer:
    """One turn's codes, cut into windows. Each window is (codes, final)."""

    def __init__(self, aloud: bool = False) -> None:
        """Reading `aloud` follows the accuracy harness: no silence in front, and no short first window."""
        self._codes = [] if aloud else [SILENCE_CODE] * LOOK_AHEAD
        self._first = not aloud

    def add(self, codes: Sequence[int], ends_turn: bool) -> Iterator[tuple[list[int], bool]]:
        self._codes += codes
        # A turn's first chunk is flushed even if it is short, so that speech starts sooner.
        least = WINDOW_CODES
        if self._first and not ends_turn:
            least = _SHORTEST_WINDOW
            self._codes[:0] = [SILENCE_CODE] * (least - len(self._codes))  # every speaking frame must give sound
        self._first = False
        while len(self._codes) >= least:
            window = self._codes[:WINDOW_CODES]
            del self._codes[: len(window) - LOOK_AHEAD]
            yield window, False
        if ends_turn:
            yield self._codes + [SILENCE_CODE] * (LOOK_AHEAD - len(self._codes)), True


class WaveStream:
    """One turn through the vocoder. The makers' 160 ms of zeros in front of a turn are left out."""

    def __init__(self, vocoder: Vocoder) -> None:
        self._vocoder = vocoder
        self._mel: Floats = np.empty((MEL_BINS, 0), np.float32)
        self._source: Floats = np.empty(0, np.float32)
        self._wave: Floats = np.empty(0, np.float32)

    def noise_shape(self, mel: Floats) -> tuple[int, int]:
        return (self._mel.shape[1] + mel.shape[1]) * FRAME_SAMPLES, HARMONICS

    def push(self, mel: Floats, noise: Floats, final: bool) -> Floats:
        mel = np.concatenate([self._mel, mel], axis=1)
        wave, source = self._vocoder.run(mel, noise, self._source)
        if len(self._wave):
            wave[:TAIL_SAMPLES] = wave[:TAIL_SAMPLES] * _FADE[:TAIL_SAMPLES] + self._wave * _FADE[TAIL_SAMPLES:]
        self._mel = mel[:, -TAIL_FRAMES:]
        self._source = source[-TAIL_SAMPLES:]
        self._wave = wave[-TAIL_SAMPLES:]
        return wave if final else wave[:-TAIL_SAMPLES]
