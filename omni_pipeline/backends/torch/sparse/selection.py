"""Which blocks a query keeps. It depends on that query and the keys before it alone, and so not on chunk sizes."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from omni_pipeline.backends.torch.cache import Cache, Rows
from omni_pipeline.weights.hf_config import SparseConfig

COARSE = 4  # the windows that normalise the scores are this many times longer, and further apart


class Refresh(NamedTuple):
    """Means to compute, and the slots of their keys."""

    written: Tensor  # [windows]
    read: Tensor  # [windows * kernel]


class WindowMeans:
    """The mean key of each window, in every layer and seat. One that has not ended yet may hold anything."""

    def __init__(self, cache: Cache, kernel: int, stride: int) -> None:
        self._cache = cache
        self._kernel = kernel
        self._stride = stride
        self._count = -(-cache.capacity // stride)
        layers, _, _, heads, size = cache.layers.shape
        self._means = cache.layers.new_zeros(layers, cache.seats, self._count, heads, size)
        self._numbers = torch.arange(max(self._count, kernel), device=cache.layers.device)

    def plan(self, seats: Tensor, starts: Tensor, length: int) -> Refresh:
        """For the windows that end within `length` positions of each row's start."""
        first = ((starts - self._kernel) // self._stride + 1).clamp(min=0)
        windows = (first[:, None] + self._numbers[: -(-length // self._stride)]).clamp(max=self._count - 1)
        positions = windows[..., None] * self._stride + self._numbers[: self._kernel]
        slots = seats[:, None, None] * self._cache.capacity + positions.clamp(max=self._cache.capacity - 1)
        return Refresh((seats[:, None] * self._count + windows).flatten(), slots.flatten())

    def refresh(self, layer: int, plan: Refresh) -> None:
        keys = self._cache.layers[layer].index_select(0, plan.read)[:, 0]
        means = keys.unflatten(0, (-1, self._kernel)).float().mean(1)
        self._means[layer].flatten(0, 1).index_copy_(0, plan.written, means.to(keys.dtype))

    def of(self, layer: int, rows: Rows) -> Tensor:
        """[rows, key heads, size, windows]"""
        means = self._means[layer]
        means = means.index_select(0, rows.seats) if rows.only_seat is None else means[rows.only_seat, None]
        return means[:, : -(-rows.span // self._stride)].permute(0, 2, 3, 1)

    def unended(self, positions: Tensor, windows: int) -> Tensor:
        """[rows, length] -> [rows, 1, length, windows]"""
        return self._numbers[:windows] * self._stride + self._kernel - 1 > positions[:, None, :, None]


def block_scores(
    query: Tensor, fine: Tensor, coarse: Tensor, unended: tuple[Tensor, Tensor], config: SparseConfig
) -> Tensor:
    """[rows, key heads, length, group, size] against `WindowMeans.of` -> [rows, key heads, length, blocks]"""
    fine_unended, coarse_unended = unended
    flat = (query * query.shape[-1] ** -0.5).flatten(2, 3)

    def against(means: Tensor) -> Tensor:
        return torch.unflatten((flat @ means).float(), 2, query.shape[2:4])

    normaliser = against(coarse).masked_fill_(coarse_unended[:, :, :, None], -torch.inf).logsumexp(-1, keepdim=True)
    normaliser = normaliser.masked_fill(normaliser == -torch.inf, 0)  # no coarse window has ended
    scores = against(fine).sub_(normaliser).exp_().sum(3).masked_fill_(fine_unended, 0)
    # A block takes the best of the windows that overlap it.
    step, earlier = config.block_size // config.kernel_stride, config.kernel_size // config.kernel_stride - 1
    padded = functional.pad(scores, (earlier, -scores.shape[-1] % step))
    return padded.unfold(-1, step + earlier, step).amax(-1)


def forced_blocks(positions: Tensor, blocks: Tensor, config: SparseConfig) -> Tensor:
    """The first blocks, the query's own, and those of the window before it. [rows, length] -> [rows, length, blocks]"""
    own = positions[..., None] // config.block_size
    is_local = blocks >= own - config.window_size // config.block_size
    return ((blocks < config.init_blocks) | is_local) & (blocks <= own)


def blocks_kept(config: SparseConfig) -> int:
    return config.topk + config.window_size // config.block_size


def choose_blocks(scores: Tensor, positions: Tensor, blocks: Tensor, config: SparseConfig) -> Tensor:
    """Booleans like `scores`. Neighbours often tie, since they share a window, and then the earlier one wins."""
    forced = forced_blocks(positions, blocks, config)[:, None]
    positions = positions[:, None, :, None]
    begun = blocks * config.block_size <= positions
    scores = scores.nan_to_num().masked_fill(forced, torch.inf).masked_fill(~begun, -1)
    best = scores.argsort(dim=-1, descending=True, stable=True)[..., : blocks_kept(config)]
    chosen = torch.zeros_like(scores).scatter_(-1, best, 1.0) > 0
    return (chosen | (positions < config.dense_len)) & begun
