"""The APM: Whisper's encoder with a cache, and the projector into the LLM."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from omni_pipeline.backends.builtin.device_function import DeviceFunction
from omni_pipeline.backends.builtin.layers import EncoderBlock, Target, Weights, attention_mask
from omni_pipeline.events import Floats
from omni_pipeline.minicpm.bundle import MEL_BINS
from omni_pipeline.minicpm.interfaces import AudioChunk
from omni_pipeline.weights.gguf_file import GgufFile

_EPS = 1e-5
_SECOND = 50  # positions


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

    def transform(
        self, x: Tensor, places: Tensor | None = None, cache: Tensor | None = None, mask: Tensor | None = None
    ) -> Tensor:
        """Take rows through the blocks. They join `cache` at `places`, by default the first."""
        places = torch.arange(len(x), device=x.device) if places is None else places
        x = x + self._positions[places]
        for index, block in enumerate(self._blocks):
            x = block(x, mask, None if cache is None else cache[index], places)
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

        # A layer's keys, and its values, are one contiguous batch of all the seats.
        shape = layers, 2, seats, heads, encoder.capacity, encoder.width // heads
        self._cache = torch.zeros(shape, dtype=target.dtype, device=target.device)
        self._lengths = [0] * seats  # the positions that each seat holds

        self._run_clip = DeviceFunction(self._clip, target, "the APM")
        self._run_chunk = DeviceFunction(self._chunk, target, "the APM")
        mels = {lead: np.zeros((MEL_BINS, 2 * (lead + _SECOND + 1)), np.float32) for lead in (0, 1)}
        places = np.arange(_SECOND)
        self._run_chunk.capture(
            [(seat, mel, lead, places, encoder.capacity) for seat in range(seats) for lead, mel in mels.items()],
            state=[self._cache[..., :_SECOND, :]],
        )

    def stream(self, chunks: Sequence[AudioChunk]) -> list[Floats]:
        embeddings = []
        for seat, mel, lead in chunks:
            count = (mel.shape[1] + 1) // 2 - lead - 1
            places = self._lengths[seat] + np.arange(count)
            self._lengths[seat] += count
            attended = self._encoder.capacity if self._target.fixed else self._lengths[seat]
            embeddings.append(self._run_chunk(seat, mel, lead, places, attended))
        return embeddings

    def clip(self, mel: Floats) -> Floats:
        embeddings: Floats = self._run_clip(mel)
        return embeddings

    def clear(self, seat: int) -> None:
        self._lengths[seat] = 0
        if self._target.fixed:  # unused positions are then attended under a mask, which does not hide NaN
            self._cache[:, :, seat] = 0

    def _chunk(self, seat: int, mel: Tensor, lead: int, places: Tensor, attended: int) -> Tensor:
        x = self._encoder.convolve(mel)[lead:-1]
        mask = None
        if self._target.fixed:
            mask = attention_mask(torch.arange(attended, device=x.device) <= places[-1:], len(x), self._target.dtype)
        return self._project(self._encoder.transform(x, places, self._cache[:, :, seat, :, :attended], mask))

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
