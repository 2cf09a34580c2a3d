"""Causal attention over the cache."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from omni_pipeline.backends.builtin.layers import Target
from omni_pipeline.backends.torch.cache import Access, Cache, Rows

# A layer's number, its queries [rows, length, heads, size], and the keys and values to store first, which are
# [rows, length, key or value, key heads, size] -> [rows, length, heads * size]
Attend = Callable[[int, Tensor, Tensor], Tensor]


class Attention:
    def __init__(self, cache: Cache, target: Target, group: int) -> None:
        """`group` query heads share each key head."""
        self.cache = cache
        self._target = target
        self._group = group

    def for_pass(self, rows: Rows, access: Access) -> Attend:
        """Work out once what all the layers of a pass share."""
        mask = access.visible  # boolean, since any other keeps an NPU off its fused attention
        if self._target.device.type == "cpu" and not self._target.fixed:
            mask = as_bias(mask, self._target.dtype)  # each layer would otherwise do this again
        mask = mask.repeat(1, 1, self._group, 1)

        def attend(layer: int, query: Tensor, new: Tensor) -> Tensor:
            slots = self.cache.layers[layer]
            access.write(slots, new)
            return attend_in_groups(query, access.held(slots), mask)

        return attend

    def keys_moved(self, seat: int) -> None:
        """Called after an eviction."""


def attend_in_groups(query: Tensor, held: Sequence[Tensor], mask: Tensor) -> Tensor:
    """[rows, length, heads, size] over keys and values [rows, key heads, span, size] -> [rows, length, heads * size]

    The heads that share a key head become one longer run of queries, so the cache is read once and never repeated.
    """
    keys, values = held
    rows, length, heads, size = query.shape
    grouped = query.transpose(1, 2).reshape(rows, keys.shape[1], -1, size)
    mixed = functional.scaled_dot_product_attention(grouped, keys, values, mask)
    return mixed.reshape(rows, heads, length, size).transpose(1, 2).flatten(2)


def as_bias(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.where(visible, 0.0, -torch.inf).to(dtype)
