"""Whisper's log-mel features, for whole clips and for a stream."""

from __future__ import annotations

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from omni_pipeline.events import INPUT_RATE, Floats

FFT = 400
HOP = 160
CLIP_SAMPLES = 30 * INPUT_RATE

_WINDOW = np.hanning(FFT + 1)[:-1]
_RANGE = 8.0  # the dynamic floor lies this many decades under the peak


def whisper_filters(bins: int = 80, rate: int = INPUT_RATE, fft: int = FFT) -> Floats:
    """[bins, fft / 2 + 1]: equal-area triangles on the Slaney scale, from 0 to 8 kHz."""
    step = math.log(6.4) / 27
    mels = np.linspace(0.0, 15 + math.log(8.0) / step, bins + 2)
    edges = np.where(mels < 15, mels * 200 / 3, 1000 * np.exp(step * (mels - 15)))[:, None]
    low, mid, high = edges[:-2], edges[1:-1], edges[2:]
    hertz = np.linspace(0.0, rate / 2, fft // 2 + 1)
    triangles = np.minimum((hertz - low) / (mid - low), (high - hertz) / (high - mid))
    return np.asarray(np.maximum(triangles, 0) * 2 / (high - low), np.float32)


def _log_mel(filters: Floats, samples: Floats, first: int, end: int) -> Floats:
    """Frames `first` up to `end` of the samples, reflected at both ends: [bins, frames]."""
    frames = sliding_window_view(np.pad(samples, FFT // 2, "reflect"), FFT)[first * HOP : end * HOP : HOP]
    power = np.abs(np.fft.rfft(frames * _WINDOW)) ** 2
    return np.asarray(np.log10(np.maximum(filters @ power.T, 1e-10)), np.float32)


def _features(log_mel: Floats, peak: float) -> Floats:
    return np.asarray((np.maximum(log_mel, peak - _RANGE) + 4) / 4, np.float32)


def clip_mel(filters: Floats, samples: Floats) -> Floats:
    """Features of up to 30 s, as if zero-padded to that length: [bins, ceil(samples / 160)]."""
    # Frames that hold only padding cannot raise the peak, so most of it is left out.
    padded = np.pad(samples, (0, min(2 * FFT, CLIP_SAMPLES - len(samples))))
    log_mel = _log_mel(filters, padded, 0, len(padded) // HOP)
    return _features(log_mel[:, : math.ceil(len(samples) / HOP)], log_mel.max())


def unpadded_mel(filters: Floats, samples: Floats) -> Floats:
    """Features of a clip as it stands: [bins, samples // 160]."""
    log_mel = _log_mel(filters, samples, 0, len(samples) // HOP)
    return _features(log_mel, log_mel.max())


class MelStream:
    """Features of one second at a time, with two frames of context on each side (none before the first)."""

    _LEAD = 560  # zeros in front of the session's audio
    _HELD = 80  # a chunk's last samples wait for the next one
    _FRAMES = 105  # a second's 100, two on each side, and the one at the window's edge
    _SLIDE = 10 * INPUT_RATE
    _FLOOR_FROM = 5 * INPUT_RATE  # a shorter window gets no dynamic floor

    def __init__(self, filters: Floats) -> None:
        self._filters = filters
        self._samples: Floats = np.zeros(self._LEAD, np.float32)
        self._peaks: Floats = np.empty(0, np.float32)  # of each frame of the window

    def push(self, second: Floats) -> Floats:
        """[16000] -> [bins, 104], or 102 frames for the first second."""
        self._samples = np.concatenate([self._samples, second])
        if len(self._samples) - self._HELD >= CLIP_SAMPLES:
            self._samples = self._samples[self._SLIDE :]
            self._peaks = self._peaks[self._SLIDE // HOP :]
            self._peaks[:2] = _log_mel(self._filters, self._samples[: 2 * FFT], 0, 2).max(axis=0)  # now reflected
        window = self._samples[: -self._HELD]
        end = len(window) // HOP
        first = max(end - self._FRAMES, 0)
        # The last frame is reflected at the window's edge: it counts for the peak, but is not handed on.
        log_mel = _log_mel(self._filters, window, first, end)
        self._peaks = np.concatenate([self._peaks[:first], log_mel.max(axis=0)])
        peak = self._peaks.max() if len(window) >= self._FLOOR_FROM else -math.inf
        return _features(log_mel[:, :-1], peak)
