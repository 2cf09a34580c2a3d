"""A CPU's sparse prefill. Copying each query's blocks would cost more than it saves, so queries go to the blocks.

The forced blocks are much the same for a whole chunk, and take one call of plain attention. For each other block,
the queries that picked it are gathered in tiles, and their parts are added to that result.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from omni_pipeline.backends.torch.attention import as_bias

_TILE = 8  # queries, each with all the heads of its group
_TILES_AT_ONCE = 16  # so that their scores stay in the CPU's cache


class TiledRow:
    """One row of a pass."""

    def __init__(self, positions: Tensor, forced: Tensor, block_size: int, group: int, dtype: torch.dtype) -> None:
        """`forced` is [length, blocks]."""
        self._forced = forced
        self._block_size = block_size
        near = (forced.any(0).nonzero() * block_size + torch.arange(block_size)).flatten()
        self._near = near[near <= positions[-1]]
        visible = forced[:, self._near // block_size] & (self._near <= positions[:, None])
        self._bias = as_bias(visible, dtype).repeat_interleave(group, dim=0)

    def __call__(self, query: Tensor, slots: Tensor, chosen: Tensor) -> Tensor:
        """[key heads, length, group, size] -> the same, over the seat's `slots`.

        `chosen` is [key heads, length, blocks]. The result is not finite where a far key outweighs all the forced
        ones by more than the type can hold.
        """
        keys, values = slots.index_select(0, self._near)[None].permute(2, 0, 3, 1, 4)
        near, log_mass = torch._scaled_dot_product_flash_attention_for_cpu(
            query.flatten(1, 2)[None], keys, values, attn_mask=self._bias
        )
        near, log_mass = near[0].unflatten(1, query.shape[1:3]), log_mass[0].unflatten(1, query.shape[1:3])
        whole = len(slots) // self._block_size
        blocks = slots[: whole * self._block_size].unflatten(0, (whole, self._block_size))
        far = chosen & ~self._forced
        heads = [_add_far(query[n], near[n], log_mass[n], blocks[:, :, :, n], far[n]) for n in range(len(query))]
        return torch.stack(heads).to(query.dtype)


def _add_far(query: Tensor, near: Tensor, log_mass: Tensor, blocks: Tensor, far: Tensor) -> Tensor:
    """For one key head. Weights are relative to the forced blocks' mass, which therefore counts as 1."""
    _, group, size = query.shape
    query, total, log_mass = map(_with_spare_row, (query * size**-0.5, near.float(), log_mass[..., None]))
    mass = torch.ones_like(log_mass)
    members, owners = _tiles(far)
    for first in range(0, len(owners), _TILES_AT_ONCE):
        some = slice(first, first + _TILES_AT_ONCE)
        who = members[some].flatten()
        keys, values = blocks.index_select(0, owners[some]).unbind(2)
        scores = query.index_select(0, who).view(len(keys), -1, size) @ keys.mT
        weights = scores.float().view(len(who), group, -1).sub_(log_mass.index_select(0, who)).exp_()
        mass.index_add_(0, who, weights.sum(-1, keepdim=True))
        mixed = weights.to(values.dtype).view_as(scores) @ values
        total.index_add_(0, who, mixed.float().view(len(who), group, size))
    return (total / mass.masked_fill(mass.isinf(), torch.nan))[:-1]


def _tiles(far: Tensor) -> tuple[Tensor, Tensor]:
    """[length, blocks] -> each tile's queries and its block. A block's last tile is filled with the spare row."""
    counts = far.sum(0)
    tiles = -(-counts // _TILE)
    block, query = far.T.nonzero().unbind(1)
    padding = tiles * _TILE - counts
    members = torch.full((int(tiles.sum()) * _TILE,), len(far))
    members[torch.arange(len(query)) + (padding.cumsum(0) - padding)[block]] = query
    return members.view(-1, _TILE), torch.repeat_interleave(tiles)


def _with_spare_row(values: Tensor) -> Tensor:
    return functional.pad(values, (0, 0, 0, 0, 0, 1)).contiguous()
