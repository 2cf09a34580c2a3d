"""The APM: Whisper's encoder with a cache, and the projector into the LLM."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from omni_pipeline.backends.builtin.device_function import DeviceFunction
from omni_pipeline.backends.builtin.layers import Attention, EncoderBlock, Target, Weights, among_themselves
from omni_pipeline.backends.builtin.seat_caches import (
    GroupPlan,
    SeatCaches,
    SeatPlan,
    attend_cached,
    batch_sizes,
    idle_seats,
)
from omni_pipeline.events import Floats
from omni_pipeline.minicpm.bundle import MEL_BINS
from omni_pipeline.minicpm.interfaces import AudioChunk
from omni_pipeline.weights.gguf_file import GgufFile

_EPS = 1e-5
_SECOND = 50  # positions
_SECOND_FRAMES = 2 * _SECOND + 3  # the mel frames that they read, two of them from the second before


def _whisper_block(weights: Weights, width: int, heads: int) -> EncoderBlock:
    query = weights.pair("attn.query", width, width)
    key = weights.tensor("attn.key.weight", width, width)
    value = weights.pair("attn.value", width, width)
    return EncoderBlock(
        heads=heads,
        attention_norm=weights.norm("attn_ln", width, _EPS),
        qkv=weights.joined(query, (key, key.new_zeros(width)), value),
        out=weights.linear("attn.out", width, width),
        mlp_norm=weights.norm("mlp_ln", width, _EPS),
        widen=weights.linear("mlp.0", -1, width, gelu="erf"),
        narrow=weights.linear("mlp.2", width, -1),
    )


class WhisperEncoder:
    """Whisper's encoder, as weights alone: a call brings any cache."""

    def __init__(self, weights: Weights, layers: int, heads: int) -> None:
        self._positions = weights.tensor("positional_embedding", -1, -1)
        self.capacity, self.width = self._positions.shape
        width = self.width
        self._conv1 = weights.conv("conv1", width, MEL_BINS, 3, gelu="erf")
        self._conv2 = weights.conv("conv2", width, width, 3, stride=2, gelu="erf")
        self._blocks = [_whisper_block(weights.under(f"blocks.{n}"), width, heads) for n in range(layers)]
        self._norm = weights.norm("ln_post", width, _EPS)

    def convolve(self, mel: Tensor) -> Tensor:
        """[80, frames] -> [ceil(frames / 2), width]"""
        x = self._conv1(pad(mel.T, (0, 0, 1, 1)))
        return self._conv2(pad(x, (0, 0, 1, 1)))

    def convolve_seconds(self, mels: Tensor, leads: Tensor) -> Tensor:
        """[n, 103, 80] -> [n * 50, width]. Where a lead is 0 the sound begins there, after the padding's zeros."""
        x = self._conv1(mels)
        x[:, 0] *= leads[:, None]
        return self._conv2(x).flatten(0, 1)

    def transform(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """Take a whole clip's rows through the blocks."""
        places = torch.arange(len(x), device=x.device)
        return self.transform_at(x, places, [among_themselves(mask)] * len(self._blocks))

    def transform_at(self, x: Tensor, places: Tensor, attentions: Sequence[Attention]) -> Tensor:
        x = x + self._positions[places]
        for block, attention in zip(self._blocks, attentions, strict=True):
            x = block(x, attention)
        return self._norm(x)


class Apm:
    def __init__(self, file: GgufFile, target: Target, seats: int = 1) -> None:
        weights = Weights(file, target)
        layers = int(file.key("encoder_layers"))
        heads = int(file.key("encoder_attention_heads"))
        self._target = target
        self._encoder = encoder = WhisperEncoder(weights.under("encoder"), layers, heads)
        self._pool = int(file.key("audio_pool_step"))
        self._linear1 = weights.linear("audio_projector.linear1", -1, encoder.width)
        self._linear2 = weights.linear("audio_projector.linear2", -1, file.shape("audio_projector.linear1.weight")[0])
        self._llm_width = file.shape("audio_projector.linear2.weight")[0]

        self._layers = layers
        slots = encoder.capacity + (_SECOND if target.capture else 0)  # even a full seat can take padding
        self._caches = SeatCaches(target, seats, (layers, 2, 1, heads, slots, encoder.width // heads))
        self._lengths = [0] * seats  # the positions that each seat holds

        self._run_clip = DeviceFunction(self._clip, target, "the APM")
        self._run_seconds = DeviceFunction(self._seconds, target, "the APM")
        self._run_seconds.capture(map(self._example, batch_sizes(seats)), state=self._caches.first_slots(_SECOND))
        if target.device.type != "cpu":  # a device loads each kernel on first use, and a clip has some of its own
            self.clip(np.zeros((MEL_BINS, 4 * _SECOND), np.float32))

    def stream(self, chunks: Sequence[AudioChunk]) -> list[Floats]:
        embeddings = self._run_seconds(*self._arguments(chunks))
        for chunk in chunks:
            self._lengths[chunk.seat] += _SECOND
        return list(embeddings[: len(chunks)])

    def clip(self, mel: Floats) -> Floats:
        embeddings: Floats = self._run_clip(mel)
        return embeddings

    def clear(self, seat: int) -> None:
        self._lengths[seat] = 0
        if self._target.fixed:  # unused positions are then attended under a mask, which does not hide NaN
            self._caches.views[seat].zero_()

    def _example(self, size: int) -> tuple[Any, ...]:
        mels = np.random.default_rng(0).standard_normal((size, MEL_BINS, _SECOND_FRAMES + 1), np.float32)
        return self._arguments([AudioChunk(seat, mel, lead=1) for seat, mel in enumerate(mels)])

    def _arguments(self, chunks: Sequence[AudioChunk]) -> tuple[Any, ...]:
        """Those of `_seconds`. Every chunk gets one shape, whatever its lead."""
        seats = [chunk.seat for chunk in chunks]
        seats += idle_seats(seats, len(self._lengths), self._target)
        mels = np.zeros((len(seats), _SECOND_FRAMES, MEL_BINS), np.float32)
        leads = np.zeros(len(seats), np.float32)
        places = np.zeros((len(seats), _SECOND), np.int64)
        for index, (seat, mel, lead) in enumerate(chunks):
            mels[index, 2 * (1 - lead) :] = mel.T[:-1]
            leads[index] = lead
            places[index] = self._lengths[seat] + np.arange(_SECOND)
        plans = []
        for seat in seats:
            slots = np.arange(self._lengths[seat] + _SECOND)
            plans.append(SeatPlan(new=slots[-_SECOND:], places=slots))
        return mels, leads, places.ravel(), self._caches.plan(seats, plans)

    def _seconds(self, mels: Tensor, leads: Tensor, places: Tensor, plans: Sequence[GroupPlan]) -> Tensor:
        groups = self._caches.groups(plans)
        attentions = [partial(attend_cached, groups, layer, masked=self._target.fixed) for layer in range(self._layers)]
        x = self._encoder.transform_at(self._encoder.convolve_seconds(mels, leads), places, attentions)
        return self._project(x).view(len(mels), -1, self._llm_width)

    def _clip(self, mel: Tensor) -> Tensor:
        x = self._encoder.convolve(mel)
        blocks = torch.arange(len(x), device=x.device) // _SECOND
        return self._project(self._encoder.transform(x, mask=blocks[None, :] <= blocks[:, None]))

    def _project(self, x: Tensor) -> Tensor:
        count = len(x) // self._pool
        if not count:
            return x.new_zeros(0, self._llm_width)
        # The mean commutes with the second layer, which then has a fifth of the rows.
        pooled = self._linear1(x[: count * self._pool]).relu_().unflatten(0, (count, self._pool)).mean(1)
        return self._linear2(pooled)
