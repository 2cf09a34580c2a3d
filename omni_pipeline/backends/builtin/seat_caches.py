"""Every seat's keys and values, and attention over them for a batch whose rows lie one seat after another.

Only attention tells the seats apart. With fixed shapes they share one block of memory and attend in one call.
Otherwise each has memory of its own and attends at its own length, so no other seat affects its speed or rounding.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from omni_pipeline.backends.builtin.layers import Target, attend, attention_mask


def batch_sizes(seats: int) -> list[int]:
    """The sizes that are captured: the powers of two, and all the seats."""
    return sorted({min(2**power, seats) for power in range(seats.bit_length() + 1)})


def idle_seats(busy: Sequence[int], seats: int, target: Target) -> list[int]:
    """The seats that fill a batch up to a captured size. Their rows are padding, written only to their free slots."""
    if not target.capture:
        return []
    size = min(size for size in batch_sizes(seats) if size >= len(busy))
    return [seat for seat in range(seats) if seat not in busy][: size - len(busy)]


class SeatPlan(NamedTuple):
    """One seat's use of its cache. As in every plan, the host makes arrays, and the device gets them as tensors."""

    new: Any  # the slots that its rows go to
    places: Any  # for each slot, its place in the makers' cache; -1 if it is not in it


class GroupPlan(NamedTuple):
    """The plans of seats that attend in one call."""

    seats: Any  # an array; or a number, for a seat that is alone in its memory
    new: Any  # [seat, row]
    places: Any  # [seat, slot]


class Group:
    """Seats that attend in one call, during one step. Their rows are in the order seat, branch, time."""

    def __init__(self, memory: Tensor, plan: GroupPlan, first_row: int) -> None:
        """`memory` is [layer, key or value, seat, branch, head, slot, size]."""
        self.plan = plan
        self._memory = memory
        self._seats = None if isinstance(plan.seats, int) else plan.seats
        self._branches = memory.shape[3]
        self._batch = len(plan.new) * self._branches
        self.rows = slice(first_row, first_row + self._batch * plan.new.shape[1])

    def heads(self, x: Tensor) -> Tensor:
        """The batch's [row, head, size] -> this group's [seat and branch, head, time, size]"""
        return x[self.rows].view(self._batch, -1, *x.shape[1:]).transpose(1, 2)

    def join(self, layer: int, keys_and_values: Tensor) -> tuple[Tensor, Tensor]:
        """Store this group's rows of [row, key or value, head, size], and give all that it attends to."""
        memory = self._memory[layer]
        size = memory.shape[-1]
        # On any other axis than the first, an NPU rewrites the whole cache.
        memory.view(-1, size).index_copy_(0, self._cells, keys_and_values[self.rows].reshape(-1, size))
        if self._seats is not None:
            memory = memory.index_select(1, self._seats)
        keys, values = memory.flatten(1, 2)[..., : self.plan.places.shape[1], :]
        return keys, values

    @cached_property
    def mask(self) -> Tensor:
        visible = (self.plan.places >= 0)[:, None].expand(-1, self._branches, -1).flatten(0, 1)
        return attention_mask(visible, self.plan.new.shape[1])[:, None]

    @cached_property
    def _cells(self) -> Tensor:
        """Where each [seat, branch, time, key or value, head] goes in a layer's memory, seen as rows of one size."""
        lanes, slots = self._memory.shape[1:5], self._memory.shape[5]
        starts = torch.arange(0, lanes.numel() * slots, slots, device=self._memory.device).view(lanes)
        if self._seats is not None:
            starts = starts.index_select(1, self._seats)
        cells: Tensor = starts.permute(1, 2, 0, 3)[:, :, None] + self.plan.new[:, None, :, None, None]
        return cells.flatten()


def one_batch(parts: Sequence[Tensor]) -> Tensor:
    """Each group's [seat and branch, time, width] -> [row, width]"""
    rows = [part.flatten(0, 1) for part in parts]
    return rows[0] if len(rows) == 1 else torch.cat(rows)


def attend_cached(
    groups: Sequence[Group], layer: int, query: Tensor, keys_and_values: Tensor, *, masked: bool = True
) -> Tensor:
    """The rows join their seats' caches, and attend to them. Without `masked`, every planned slot is in use."""
    parts = []
    for group in groups:
        keys, values = group.join(layer, keys_and_values)
        parts.append(attend(group.heads(query), keys, values, group.mask if masked else None))
    return one_batch(parts)


class SeatCaches:
    """A seat's entry in `views` is [layer, key or value, branch, head, slot, size].

    With fixed shapes it starts as zeros, since a mask does not hide NaN. Otherwise it is not touched until written.
    """

    def __init__(self, target: Target, seats: int, shape: Sequence[int]) -> None:
        self._target = target
        if target.fixed:
            self._share(seats, shape)
        else:
            self.views = [torch.empty(*shape, dtype=target.dtype, device=target.device) for _ in range(seats)]

    def resize(self, seat: int, slots: int) -> None:
        """Make room for `slots`, and lose the seat's rows. With fixed shapes, growing moves every seat."""
        *lanes, before, size = self.views[seat].shape
        if not self._target.fixed and slots != before:
            self.views[seat] = self.views[seat].new_empty(*lanes, slots, size)
        elif slots > before:
            old_views = self.views
            self._share(len(old_views), (*lanes, slots, size))
            for view, old in zip(self.views, old_views, strict=True):
                view[..., :before, :] = old

    def plan(self, seats: Sequence[int], plans: Sequence[SeatPlan]) -> tuple[GroupPlan, ...]:
        if not self._target.fixed:
            return tuple(
                GroupPlan(seat, new[None], places[None]) for seat, (new, places) in zip(seats, plans, strict=True)
            )
        places = np.full((len(seats), self.views[0].shape[-2]), -1)
        for padded, plan in zip(places, plans, strict=True):
            padded[: len(plan.places)] = plan.places
        which = np.array(seats) if len(self.views) > 1 else 0
        return (GroupPlan(which, np.stack([plan.new for plan in plans]), places),)

    def groups(self, plans: Sequence[GroupPlan]) -> list[Group]:
        groups: list[Group] = []
        for plan in plans:
            memory = self._shared if self._target.fixed else self.views[plan.seats][:, :, None]
            groups.append(Group(memory, plan, first_row=groups[-1].rows.stop if groups else 0))
        return groups

    def first_slots(self, count: int) -> list[Tensor]:
        return [view[..., :count, :] for view in self.views]

    def _share(self, seats: int, shape: Sequence[int]) -> None:
        self._shared = torch.zeros(*shape[:2], seats, *shape[2:], dtype=self._target.dtype, device=self._target.device)
        self.views = list(self._shared.unbind(2))
