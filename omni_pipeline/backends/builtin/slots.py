"""The flow's attention caches, which begin with a voice's prompt, are written in place and are never shifted."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from omni_pipeline.backends.builtin.layers import Target


class CachePlan(NamedTuple):
    """One window's use of a cache. As in every plan, the host makes arrays, and the device gets them as tensors."""

    new: Any  # the slots that the window's rows go to
    places: Any  # for each slot, its place in the makers' cache; -1 if it is not in it


class Slots:
    """The order of one seat's rows. Attention ignores order, so only this list keeps the makers'.

    When it grows too long, it keeps its first `prompt` entries and its last `kept`.
    """

    def __init__(self, prompt: int, kept: int, most_new: int, *, newest_first: bool) -> None:
        self.capacity = prompt + kept + most_new
        self.overwritten: set[int] = set()  # slots that no longer hold their prompt row
        self.end = prompt  # no slot from here on has been written
        self._prompt = prompt
        self._kept = kept
        self._newest_first = newest_first
        self._order = np.arange(prompt)

    def admit(self, rows: int, padded: int | None = None) -> CachePlan:
        """Find slots for `rows` rows, or for `padded` rows of which only the first `rows` count."""
        new = np.setdiff1d(np.arange(self.capacity), self._order)[: padded or rows]
        order = np.concatenate([new[:rows], self._order] if self._newest_first else [self._order, new[:rows]])
        places = np.full(order.max() + 1, -1)
        places[order] = np.arange(len(order))
        self._order = np.concatenate([order[: self._prompt], order[self._prompt :][-self._kept :]])
        self.overwritten.update(new[new < self._prompt].tolist())
        self.end = max(self.end, int(new.max()) + 1)
        return CachePlan(new, places)


class PromptedCache:
    """Every seat's keys and values in one block of memory, which has room for the longest prompt so far.

    A prompt, and a seat's entry in `views`, is [layer, key or value, ..., slot, size]. With fixed shapes each view
    fills its room, so that a layer's seats are one contiguous batch. Otherwise a view has only the slots that its own
    prompt needs, so that neither its speed nor its rounding depends on the other seats' voices.
    """

    def __init__(
        self, target: Target, seats: int, prompt: Tensor, *, kept: int, most_new: int, newest_first: bool
    ) -> None:
        self.most_new = most_new
        self.views = [prompt] * seats
        self._target = target
        self._kept = kept
        self._newest_first = newest_first
        self._prompts = [prompt] * seats
        self._slots = [self._new_slots(prompt) for _ in range(seats)]
        self._grow(self._slots[0].capacity)

    def use(self, seat: int, prompt: Tensor) -> None:
        """Copy a prompt into the seat. One that is longer than any before moves every seat to new memory."""
        slots = self._new_slots(prompt)
        if slots.capacity > self._capacity:
            self._grow(slots.capacity)
        self._prompts[seat] = prompt
        self._slots[seat] = slots
        self._fill(seat, prompt)

    def clear(self, seat: int) -> None:
        """Undo the writes since the seat held only its prompt."""
        view, prompt, slots = self.views[seat], self._prompts[seat], self._slots[seat]
        if slots.overwritten:
            spoiled = slice(min(slots.overwritten), max(slots.overwritten) + 1)
            view[..., spoiled, :] = prompt[..., spoiled, :]
        view[..., prompt.shape[-2] : slots.end, :] = 0  # a mask does not hide NaN
        self._slots[seat] = self._new_slots(prompt)

    def plan(self, seat: int, rows: int) -> CachePlan:
        if not self._target.fixed:
            return self._slots[seat].admit(rows)
        new, places = self._slots[seat].admit(rows, padded=self.most_new)
        return CachePlan(new, np.pad(places, (0, self._capacity - len(places)), constant_values=-1))

    def _new_slots(self, prompt: Tensor) -> Slots:
        return Slots(prompt.shape[-2], self._kept, self.most_new, newest_first=self._newest_first)

    def _grow(self, capacity: int) -> None:
        layers, _, *heads, _, size = self.views[0].shape
        shape = layers, 2, len(self.views), math.prod(heads) * capacity * size
        self._memory = torch.empty(shape, dtype=self._target.dtype, device=self._target.device)
        self._capacity = capacity
        for seat, rows in enumerate(self.views):
            self._fill(seat, rows)

    def _fill(self, seat: int, rows: Tensor) -> None:
        _, _, *heads, filled, size = rows.shape
        slots = self._capacity if self._target.fixed else self._slots[seat].capacity
        shape = *heads, slots, size
        view = self._memory[:, :, seat, : math.prod(shape)].unflatten(-1, shape)
        view[..., :filled, :] = rows
        view[..., filled:, :] = 0
        self.views[seat] = view
