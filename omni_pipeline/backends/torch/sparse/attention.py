"""Attention over the chosen blocks, in the form that suits the pass."""

from __future__ import annotations

import torch
from torch import Tensor

from omni_pipeline.backends.builtin.layers import Target
from omni_pipeline.backends.torch.attention import Attend, Attention, as_bias, attend_in_groups
from omni_pipeline.backends.torch.cache import Access, Cache, Rows
from omni_pipeline.backends.torch.sparse.selection import (
    COARSE,
    WindowMeans,
    block_scores,
    blocks_kept,
    choose_blocks,
    forced_blocks,
)
from omni_pipeline.backends.torch.sparse.tiles import TiledRow
from omni_pipeline.weights.hf_config import SparseConfig

_LEAST_TILED = 8  # positions in a row: fewer would leave the tiles nearly empty
_SCORED_AT_ONCE = 16  # positions, on a CPU: their scores then stay in its cache


class SparseAttention(Attention):
    def __init__(self, cache: Cache, target: Target, group: int, config: SparseConfig) -> None:
        super().__init__(cache, target, group)
        self._config = config
        self._on_plain_cpu = target.device.type == "cpu" and not target.fixed
        self._means = [WindowMeans(cache, n * config.kernel_size, n * config.kernel_stride) for n in (1, COARSE)]
        self._numbers = torch.arange(max(cache.capacity, config.block_size), device=target.device)
        self._gathering = cache.layers.new_empty(0)  # a CPU's, since new pages cost more than the copy into them

    def for_pass(self, rows: Rows, access: Access) -> Attend:
        length = access.positions.shape[1]
        plans = [means.plan(rows.seats, rows.starts, length) for means in self._means]
        dense = super().for_pass(rows, access) if rows.span <= self._config.dense_len else None
        tiled = self._tiled_rows(rows, access) if not dense and self._on_plain_cpu and length >= _LEAST_TILED else []

        def refresh(layer: int) -> None:
            for means, plan in zip(self._means, plans, strict=True):
                means.refresh(layer, plan)

        def attend(layer: int, query: Tensor, new: Tensor) -> Tensor:
            if dense:
                mixed = dense(layer, query, new)
                refresh(layer)
                return mixed
            slots = self.cache.layers[layer]
            access.write(slots, new)
            refresh(layer)
            chosen = self.choose(layer, query, rows, access.positions)
            if length == 1:
                return self._gathered(query, slots, chosen, rows, access)
            if tiled:
                mixed = self._in_tiles(query, slots, chosen, rows, tiled)
                if mixed.isfinite().all():
                    return mixed
            return self._masked(query, slots, chosen, rows, access)

        return attend

    def keys_moved(self, seat: int) -> None:
        seats = torch.full((1,), seat, device=self._target.device)
        for means in self._means:
            plan = means.plan(seats, torch.zeros_like(seats), self.cache.capacity)
            for layer in range(len(self.cache.layers)):
                means.refresh(layer, plan)

    def choose(self, layer: int, query: Tensor, rows: Rows, positions: Tensor) -> Tensor:
        """[rows, length, heads, size] -> booleans, [rows, key heads, length, blocks]"""
        fine, coarse = self._means
        fine_means, coarse_means = (means.of(layer, rows) for means in self._means)
        step = _SCORED_AT_ONCE if self._on_plain_cpu else query.shape[1]
        scores = []
        for some, at in zip(self._by_key_head(query).split(step, dim=2), positions.split(step, dim=1), strict=True):
            unended = fine.unended(at, fine_means.shape[-1]), coarse.unended(at, coarse_means.shape[-1])
            scores.append(block_scores(some, fine_means, coarse_means, unended, self._config))
        return choose_blocks(torch.cat(scores, dim=2), positions, self._blocks(rows), self._config)

    def _gathered(self, query: Tensor, slots: Tensor, chosen: Tensor, rows: Rows, access: Access) -> Tensor:
        """For one position in each row: read only its blocks."""
        config = self._config
        most = max(blocks_kept(config), -(-config.dense_len // config.block_size))
        if self._on_plain_cpu:
            most = int(chosen.sum(-1).max())
        is_chosen, blocks = chosen[:, :, 0, :, None].float().topk(min(most, chosen.shape[-1]), dim=2)
        positions = blocks * config.block_size + self._numbers[: config.block_size]  # [rows, key heads, most, block]
        visible = (is_chosen > 0) & (positions <= access.positions[..., None, None])
        _, _, heads, size = slots.shape
        own_slots = rows.seats[:, None, None] * self.cache.capacity + positions.flatten(2).clamp(max=rows.span - 1)
        keys = own_slots * 2 * heads + torch.arange(heads, device=slots.device)[:, None]
        wanted = torch.stack([keys, keys + heads])
        out = self._gathering.resize_(wanted.numel(), size) if self._on_plain_cpu else None
        held = torch.index_select(slots.view(-1, size), 0, wanted.flatten(), out=out).view(*wanted.shape, size)
        mask = visible.flatten(2)[:, :, None]
        mask = as_bias(mask, query.dtype) if self._on_plain_cpu else mask.repeat(1, 1, self._group, 1)
        return attend_in_groups(query, held.unbind(), mask)

    def _masked(self, query: Tensor, slots: Tensor, chosen: Tensor, rows: Rows, access: Access) -> Tensor:
        """It reads the whole span, and so saves no time."""
        by_position = chosen[..., None].expand(*chosen.shape, self._config.block_size).flatten(3)
        visible = by_position[..., : rows.span] & access.visible
        return attend_in_groups(query, access.held(slots), visible.repeat(1, 1, self._group, 1))

    def _tiled_rows(self, rows: Rows, access: Access) -> list[TiledRow]:
        positions = access.positions.clamp(max=rows.span - 1)  # padding may stand past the span
        forced = forced_blocks(positions, self._blocks(rows), self._config)
        sizes = self._config.block_size, self._group
        return [TiledRow(*row, *sizes, self._target.dtype) for row in zip(positions, forced, strict=True)]

    def _in_tiles(self, query: Tensor, slots: Tensor, chosen: Tensor, rows: Rows, tiled: list[TiledRow]) -> Tensor:
        seats = slots.split(self.cache.capacity)
        by_row = zip(tiled, self._by_key_head(query), rows.seats.tolist(), chosen, strict=True)
        mixed = torch.stack([row(queries, seats[seat], blocks) for row, queries, seat, blocks in by_row])
        return mixed.transpose(1, 2).flatten(2)

    def _by_key_head(self, query: Tensor) -> Tensor:
        """[rows, key heads, length, group, size]"""
        return torch.unflatten(query, 2, (-1, self._group)).transpose(1, 2)

    def _blocks(self, rows: Rows) -> Tensor:
        return self._numbers[: -(-rows.span // self._config.block_size)]
