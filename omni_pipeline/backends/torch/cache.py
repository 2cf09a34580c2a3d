"""Every seat's keys and values, allocated once and written by position."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from omni_pipeline.backends.builtin.layers import Target
from omni_pipeline.backends.torch.dimensions import Dimensions
from omni_pipeline.backends.torch.rope import Rotation


class Rows(NamedTuple):
    """Whose rows a pass computes, and where each stands. The tensors are [rows]."""

    seats: Tensor
    starts: Tensor  # the seat's length before the pass
    counts: Tensor  # how many of the row's positions are not padding
    span: int  # attention reads this many positions of each seat
    only_seat: int | None  # a lone seat that the host can name is read where it lies, and not gathered


class Access(NamedTuple):
    """What a pass writes and reads in each layer's slots."""

    positions: Tensor  # [rows, length]
    written: Tensor  # [rows * length]
    read: Tensor | slice  # [rows * span]
    visible: Tensor  # [rows, 1, length, span]

    def write(self, slots: Tensor, new: Tensor) -> None:
        """Store [rows, length, key or value, heads, size]."""
        slots.index_copy_(0, self.written, new.flatten(0, 1))  # on any other axis, an NPU rewrites the whole cache

    def held(self, slots: Tensor) -> tuple[Tensor, ...]:
        """The keys and the values that the rows may attend to, each [rows, heads, span, size]."""
        held = slots[self.read] if isinstance(self.read, slice) else slots.index_select(0, self.read)
        return torch.unflatten(held, 0, (len(self.positions), -1)).permute(2, 0, 3, 1, 4).unbind()


class Cache:
    """The seats' slots lie end to end. After them come spare ones, which padding writes and nothing reads."""

    def __init__(self, dimensions: Dimensions, target: Target, seats: int, capacity: int, spare: int) -> None:
        self.seats = seats
        self.capacity = capacity
        self._first_spare = seats * capacity
        shape = (dimensions.layers, self._first_spare + spare, 2, dimensions.kv_heads, dimensions.head_size)
        self.layers = torch.zeros(shape, dtype=target.dtype, device=target.device)
        self._numbers = torch.arange(max(capacity, spare), device=target.device)

    def access(self, rows: Rows, length: int) -> Access:
        """Worked out on the device from each row's start, so that one graph serves any lengths within the span."""
        offsets, keys = self._numbers[:length], self._numbers[: rows.span]
        positions = (rows.starts[:, None] + offsets).clamp(max=self.capacity - 1)
        first_slots = rows.seats[:, None] * self.capacity
        spare = self._first_spare + self._numbers[: positions.numel()].view_as(positions)
        written = torch.where(offsets < rows.counts[:, None], first_slots + positions, spare)
        read = (first_slots + keys).flatten() if rows.only_seat is None else self._slots(rows.only_seat, 0, rows.span)
        return Access(positions, written.flatten(), read, keys <= positions[:, None, :, None])

    def move_back(self, seat: int, first: int, end: int, count: int, rotation: Rotation) -> None:
        """Move the positions from `first` to `end` back by `count`. A layer at a time, to bound the memory."""
        for layer in self.layers:
            keys, values = layer[self._slots(seat, first, end)].unbind(1)
            moved = torch.stack([rotation(keys).to(values.dtype), values], dim=1)
            layer[self._slots(seat, first - count, end - count)] = moved

    def zero(self, seat: int, end: int) -> None:
        for layer in self.layers:  # an NPU would copy a view over all layers out and back
            layer[self._slots(seat, 0, end)].zero_()

    def _slots(self, seat: int, first: int, end: int) -> slice:
        return slice(seat * self.capacity + first, seat * self.capacity + end)
