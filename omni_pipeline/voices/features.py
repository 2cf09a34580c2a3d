"""The three spectra of a voice's clip: each of the models that hear it was trained on its own."""

from __future__ import annotations

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from omni_pipeline.events import INPUT_RATE, Floats
from omni_pipeline.minicpm.bundle import MEL_BINS
from omni_pipeline.minicpm.mel import FFT, HOP, unpadded_mel, whisper_filters
from omni_pipeline.minicpm.token2wav import FRAME_SAMPLES, OUTPUT_RATE

_TOKENIZER_BINS = 128
_FLOW_FFT = 4 * FRAME_SAMPLES
_KALDI_FFT = 512
_KALDI_LOWEST_HZ = 20
_PRE_EMPHASIS = 0.97


def tokenizer_features(samples: Floats) -> Floats:
    """Whisper's log-mel: 16 kHz -> [128, frames]."""
    return unpadded_mel(whisper_filters(_TOKENIZER_BINS), samples)


def speaker_features(samples: Floats) -> Floats:
    """Kaldi's filterbank without dither, less its mean over time: 16 kHz -> [frames, 80]."""
    frames = sliding_window_view(samples.astype(np.float64), FFT)[::HOP]
    frames = frames - frames.mean(axis=1, keepdims=True)
    frames -= _PRE_EMPHASIS * np.pad(frames[:, :-1], ((0, 0), (1, 0)), "edge")
    power = np.abs(np.fft.rfft(frames * np.hanning(FFT) ** 0.85, _KALDI_FFT)) ** 2
    # Kaldi's triangles are straight on the mel scale, whose constant factor cancels.
    mels = np.log1p(np.fft.rfftfreq(_KALDI_FFT, 1 / INPUT_RATE) / 700)
    centres, step = np.linspace(np.log1p(_KALDI_LOWEST_HZ / 700), mels[-1], MEL_BINS + 2, retstep=True)
    triangles = np.maximum(1 - np.abs(mels[:, None] - centres[1:-1]) / step, 0)
    energies = np.log(np.maximum(power @ triangles, np.finfo(np.float32).eps))
    return np.asarray(energies - energies.mean(axis=0), np.float32)


def flow_mel(samples: Floats, frames: int) -> Floats:
    """The mel that the flow writes: 24 kHz -> [80, frames], cut short or with its last frame repeated."""
    padded = np.pad(samples, (_FLOW_FFT - FRAME_SAMPLES) // 2, "reflect")
    windows = sliding_window_view(padded, _FLOW_FFT)[::FRAME_SAMPLES][:frames] * np.hanning(_FLOW_FFT + 1)[:-1]
    magnitudes = np.sqrt(np.abs(np.fft.rfft(windows)) ** 2 + 1e-9)
    mel = np.log(np.maximum(whisper_filters(MEL_BINS, OUTPUT_RATE, _FLOW_FFT) @ magnitudes.T, 1e-5))
    return np.asarray(np.pad(mel, ((0, 0), (0, frames - len(windows))), "edge"), np.float32)
