"""The HiFT vocoder, written once over a few operations that onnxruntime and torch both supply."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from omni_pipeline.events import Floats
from omni_pipeline.minicpm.bundle import MEL_BINS
from omni_pipeline.minicpm.token2wav import FRAME_SAMPLES, HARMONICS, OUTPUT_RATE, TAIL_FRAMES, WINDOW_CODES, mel_frames
from omni_pipeline.weights.gguf_file import GgufFile

Value = Any  # [channels, time], in the form that the `Ops` at hand gives it

_FFT = 16
_HOP = 4
_BINS = _FFT // 2 + 1
_WINDOW = np.hanning(_FFT + 1)[:-1]
_ANGLES = 2 * np.pi * np.outer(np.arange(_BINS), np.arange(_FFT)) / _FFT
_DFT = np.concatenate([np.cos(_ANGLES), -np.sin(_ANGLES)]) * _WINDOW  # [real and imaginary bins, samples]
_INVERSE_DFT = _DFT * np.tile([1, *[2] * (_BINS - 2), 1], 2)[:, None] / _FFT
_UPSAMPLING = ((8, 4), (5, 3), (3, 2))  # stride, padding
_SOURCE_DOWNSAMPLING = ((15, 7), (3, 1), (1, 0))
_DILATIONS = (1, 3, 5)
_BLOCKS = 3  # residual blocks side by side, whose mean is a stage's output
_VOICED_HZ = 10


class Ops(Protocol):
    """Records a network. Operands may be values, or constants that have one number for each channel."""

    def input(self, channels: int) -> Value: ...

    def conv(self, x: Value, weight: Floats, bias: Floats, *, stride: int, padding: int, dilation: int) -> Value: ...

    def conv_transpose(self, x: Value, weight: Floats, bias: Floats, *, stride: int, padding: int) -> Value: ...

    def apply(self, name: str, *operands: Value | Floats) -> Value:
        """An element-wise operation by its ONNX name: Add, Mul, Min, Sin, Cos, Exp or Elu."""

    def leaky_relu(self, x: Value, slope: float) -> Value: ...

    def reflect_start(self, x: Value) -> Value:
        """Put a copy of column 1 in front."""

    def compile(self, output: Value, examples: Sequence[Sequence[Floats]] = ()) -> Callable[..., Floats]:
        """The recorded network as a function of its inputs. `examples` has the shapes that recur."""


class Hift:
    """Predicts the pitch, makes a source signal from it, and filters that into speech.

    The source is made on the host, where its running phase has float64. So `pitch_ops` must be the host's too,
    and float32: the device then has one step, and never waits in it.
    """

    def __init__(self, file: GgufFile, pitch_ops: Ops, filter_ops: Ops) -> None:
        self._pitch = _HiftBuilder(file, pitch_ops).pitch()
        self._filter = _HiftBuilder(file, filter_ops).filter()
        self._mix = file.floats("m_source.l_linear.weight", 1, HARMONICS)[0]
        self._mix_bias = file.floats("m_source.l_linear.bias", 1)

    def run(self, mel: Floats, noise: Floats, source_tail: Floats) -> tuple[Floats, Floats]:
        source = self._source(np.abs(self._pitch(mel)[0]), noise)
        source[: len(source_tail)] = source_tail
        summed = self._filter(mel, np.pad(source, _FFT // 2, "reflect")[None])
        return np.clip(summed[0] / _window_overlap(len(source)), -0.99, 0.99), source

    def _source(self, f0: Floats, noise: Floats) -> Floats:
        cycles = np.cumsum(f0, dtype=np.float64) * FRAME_SAMPLES / OUTPUT_RATE
        centres = (np.arange(len(noise)) + 0.5) / FRAME_SAMPLES - 0.5
        phase = (2 * np.pi * (np.interp(centres, np.arange(len(f0)), cycles) % 1)).astype(np.float32)
        tones = np.sin(phase[:, None] * np.arange(1, HARMONICS + 1, dtype=np.float32)) @ self._mix
        hiss = noise @ self._mix
        voiced = np.repeat(f0 > _VOICED_HZ, FRAME_SAMPLES)
        return np.asarray(np.tanh(np.where(voiced, 0.1 * tones + 0.003 * hiss, 0.1 / 3 * hiss) + self._mix_bias))


def _window_overlap(samples: int) -> Floats:
    """The overlap-added squared window, which the inverse transform divides by."""
    total = np.zeros((samples // _HOP + _FFT // _HOP, _HOP), np.float32)
    for shift, part in enumerate((_WINDOW**2).reshape(-1, _HOP)):
        total[shift : shift + samples // _HOP + 1] += part
    return total.ravel()[_FFT // 2 : -_FFT // 2]


class _HiftBuilder:
    """Records one of the vocoder's two networks."""

    def __init__(self, file: GgufFile, ops: Ops) -> None:
        self._file = file
        self._ops = ops

    def pitch(self) -> Callable[..., Floats]:
        """Mel -> pitch in Hz, before its absolute value is taken."""
        ops = self._ops
        x = ops.input(MEL_BINS)
        for layer in range(0, 10, 2):
            x = ops.apply("Elu", self._conv(x, *self._pair(f"f0_predictor.condnet.{layer}")))
        weight = self._file.floats("f0_predictor.classifier.weight", 1, -1)
        return ops.compile(self._conv(x, weight[:, :, None], self._file.floats("f0_predictor.classifier.bias", 1)))

    def filter(self) -> Callable[..., Floats]:
        """Mel and the padded source -> the overlap-added waveform. Both Fourier transforms are convolutions."""
        ops = self._ops
        mel = ops.input(MEL_BINS)
        source = ops.input(1)
        no_bias = np.zeros(2 * _BINS, np.float32)
        spectrum = ops.conv(source, _DFT[:, None].astype(np.float32), no_bias, stride=_HOP, padding=0, dilation=1)
        x = self._conv(mel, *self._pair("conv_pre"))
        for stage in range(len(_UPSAMPLING)):
            x = self._upsample(x, spectrum, stage)
        examples = []
        for tail in (0, TAIL_FRAMES):  # a turn's first window has none
            frames = mel_frames(WINDOW_CODES, final=False) + tail
            shapes = (MEL_BINS, frames), (1, frames * FRAME_SAMPLES + _FFT)
            examples.append([np.zeros(shape, np.float32) for shape in shapes])
        return ops.compile(self._waveform(x), examples)

    def _upsample(self, x: Value, spectrum: Value, stage: int) -> Value:
        """One stage, as the sum of its blocks. leaky_relu commutes with a factor, so the next weights take the mean."""
        ops = self._ops
        weight, bias = self._pair(f"ups.{stage}")
        if stage > 0:
            weight = weight * (1 / _BLOCKS)
        stride, padding = _UPSAMPLING[stage]
        x = ops.conv_transpose(ops.leaky_relu(x, 0.1), weight, bias, stride=stride, padding=padding)
        if stage == len(_UPSAMPLING) - 1:
            x = ops.reflect_start(x)
        weight, bias = self._pair(f"source_downs.{stage}")
        stride, padding = _SOURCE_DOWNSAMPLING[stage]
        excitation = ops.conv(spectrum, weight, bias, stride=stride, padding=padding, dilation=1)
        x = ops.apply("Add", x, self._residual(excitation, f"source_resblocks.{stage}"))
        first, second, third = (self._residual(x, f"resblocks.{_BLOCKS * stage + n}") for n in range(_BLOCKS))
        return ops.apply("Add", ops.apply("Add", first, second), third)

    def _waveform(self, x: Value) -> Value:
        """The last stage's sum -> each bin's level and angle -> their inverse transform."""
        ops = self._ops
        x = ops.leaky_relu(x, 0.01)
        weight, bias = self._pair("conv_post")
        weight = weight * (1 / _BLOCKS)
        level = ops.apply("Exp", self._conv(x, weight[:_BINS], bias[:_BINS]))
        level = ops.apply("Min", level, np.full(_BINS, 100, np.float32))
        angle = ops.apply("Sin", self._conv(x, weight[_BINS:], bias[_BINS:]))
        kernels = _INVERSE_DFT.astype(np.float32).reshape(2, _BINS, 1, _FFT)
        halves = []  # from the real parts, and from the imaginary
        for wave, kernel in zip(("Cos", "Sin"), kernels, strict=True):
            bins = ops.apply("Mul", level, ops.apply(wave, angle))
            halves.append(ops.conv_transpose(bins, kernel, np.zeros(1, np.float32), stride=_HOP, padding=_FFT // 2))
        return ops.apply("Add", *halves)

    def _residual(self, x: Value, name: str) -> Value:
        ops = self._ops
        for index, dilation in enumerate(_DILATIONS):
            alpha1, alpha2 = (self._file.floats(f"{name}.activations{n}.{index}.alpha", -1) for n in (1, 2))
            y = self._conv(self._snake(x, alpha1), *self._pair(f"{name}.convs1.{index}"), dilation)
            x = ops.apply("Add", x, self._conv(self._snake(y, alpha2), *self._pair(f"{name}.convs2.{index}")))
        return x

    def _snake(self, x: Value, alpha: Floats) -> Value:
        ops = self._ops
        wave = ops.apply("Sin", ops.apply("Mul", x, alpha))
        return ops.apply("Add", x, ops.apply("Mul", ops.apply("Mul", wave, wave), 1 / (alpha + 1e-9)))

    def _conv(self, x: Value, weight: Floats, bias: Floats, dilation: int = 1) -> Value:
        padding = dilation * (weight.shape[2] - 1) // 2
        return self._ops.conv(x, weight, bias, stride=1, padding=padding, dilation=dilation)

    def _pair(self, name: str) -> tuple[Floats, Floats]:
        return self._file.floats(f"{name}.weight", -1, -1, -1), self._file.floats(f"{name}.bias", -1)
