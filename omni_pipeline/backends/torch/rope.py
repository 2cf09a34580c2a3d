"""Rotary position embedding, over the two halves of each head."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from omni_pipeline.backends.torch.dimensions import Dimensions


class Rotation(NamedTuple):
    cos: Tensor  # [..., 1, head size], in float32
    sin: Tensor  # likewise, with its first half negated

    def __call__(self, heads: Tensor) -> Tensor:
        """[..., heads, head size] -> the same, in float32"""
        heads = heads.float()
        first, second = heads.chunk(2, dim=-1)
        return torch.addcmul(heads * self.cos, torch.cat([second, first], dim=-1), self.sin)


class Rope:
    def __init__(self, dimensions: Dimensions, positions: int, device: torch.device) -> None:
        """LongRoPE's factors follow the whole context and not the length so far, since cached keys cannot change."""
        waves, count = dimensions.waves, dimensions.head_size // 2
        stretch = waves.long_stretch if positions > waves.short_context else waves.stretch
        angles = np.arange(positions)[:, None] * (waves.base ** (-np.arange(count) / count) / stretch)
        cos, sin = waves.amplitude * np.cos(angles), waves.amplitude * np.sin(angles)
        self._amplitude = waves.amplitude
        self._cos = torch.from_numpy(np.hstack([cos, cos])).float().to(device)
        self._sin = torch.from_numpy(np.hstack([-sin, sin])).float().to(device)

    def at(self, positions: Tensor) -> Rotation:
        cos, sin = (table.index_select(0, positions.flatten()) for table in (self._cos, self._sin))
        return Rotation(cos.view(*positions.shape, 1, -1), sin.view(*positions.shape, 1, -1))

    def back(self, count: int) -> Rotation:
        """What moves a key to a position `count` earlier. The key has its amplitude already."""
        return Rotation(self._cos[count] / self._amplitude, self._sin[count] / -self._amplitude)
