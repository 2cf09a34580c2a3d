"""Rotary position embedding, over the two halves of each head."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from omni_pipeline.backends.torch.dimensions import Dimensions
from omni_pipeline.weights.gguf_file import GgufFile

_STRETCH = "rope_freqs.weight"  # Llama 3 lengthens its slow waves by these factors


class Rotation(NamedTuple):
    cos: Tensor  # [..., 1, head size], in float32
    sin: Tensor  # likewise, with its first half negated

    def __call__(self, heads: Tensor) -> Tensor:
        """[..., heads, head size] -> the same, in float32"""
        heads = heads.float()
        first, second = heads.chunk(2, dim=-1)
        return torch.addcmul(heads * self.cos, torch.cat([second, first], dim=-1), self.sin)


class Rope:
    def __init__(self, file: GgufFile, dimensions: Dimensions, positions: int, device: torch.device) -> None:
        waves = dimensions.head_size // 2
        speeds = dimensions.rope_base ** (-np.arange(waves) / waves)
        if _STRETCH in file.tensors:
            speeds /= file.floats(_STRETCH, waves)
        angles = np.arange(positions)[:, None] * speeds
        self._cos = torch.from_numpy(np.hstack([np.cos(angles), np.cos(angles)])).float().to(device)
        self._sin = torch.from_numpy(np.hstack([-np.sin(angles), np.sin(angles)])).float().to(device)

    def at(self, positions: Tensor) -> Rotation:
        cos, sin = (table.index_select(0, positions.flatten()) for table in (self._cos, self._sin))
        return Rotation(cos.view(*positions.shape, 1, -1), sin.view(*positions.shape, 1, -1))

    def back(self, count: int) -> Rotation:
        """What moves a key to a position `count` earlier."""
        return Rotation(self._cos[count], -self._sin[count])
