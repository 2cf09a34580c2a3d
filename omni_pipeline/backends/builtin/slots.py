"""The flow's attention caches, which begin with a voice's prompt, are written in place and are never shifted."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from omni_pipeline.backends.builtin.layers import Target
from omni_pipeline.backends.builtin.seat_caches import GroupPlan, SeatCaches, SeatPlan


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

    def admit(self, rows: int, padded: int | None = None) -> SeatPlan:
        """Find slots for `rows` rows, or for `padded` rows of which only the first `rows` count."""
        new = np.setdiff1d(np.arange(self.capacity), self._order)[: padded or rows]
        order = np.concatenate([new[:rows], self._order] if self._newest_first else [self._order, new[:rows]])
        places = np.full(order.max() + 1, -1)
        places[order] = np.arange(len(order))
        self._order = np.concatenate([order[: self._prompt], order[self._prompt :][-self._kept :]])
        self.overwritten.update(new[new < self._prompt].tolist())
        self.end = max(self.end, int(new.max()) + 1)
        return SeatPlan(new, places)


class PromptedCache:
    """Every seat's cache of one kind. A prompt is [layer, key or value, branch, head, row, size].

    A seat gets its copy of the prompt when it is first cleared or planned, so an unused one takes no memory on a CPU.
    """

    def __init__(
        self, target: Target, seats: int, prompt: Tensor, *, kept: int, most_new: int, newest_first: bool
    ) -> None:
        self.most_new = most_new
        self._target = target
        self._kept = kept
        self._newest_first = newest_first
        self._prompts = [prompt] * seats
        self._slots = [self._new_slots(prompt) for _ in range(seats)]
        self._unfilled = set(range(seats))
        self.memory = SeatCaches(target, seats, (*prompt.shape[:-2], self._slots[0].capacity, prompt.shape[-1]))

    def use(self, seat: int, prompt: Tensor) -> None:
        """Give the seat another prompt. Its memory may move, and with fixed shapes every seat's."""
        slots = self._new_slots(prompt)
        self.memory.resize(seat, slots.capacity)
        self._prompts[seat] = prompt
        self._slots[seat] = slots
        self._unfilled.add(seat)

    def clear(self, seat: int) -> None:
        """Undo the writes since the seat held only its prompt."""
        self._fill(seat)
        view, prompt, slots = self.memory.views[seat], self._prompts[seat], self._slots[seat]
        if slots.overwritten:
            spoiled = slice(min(slots.overwritten), max(slots.overwritten) + 1)
            view[..., spoiled, :] = prompt[..., spoiled, :]
        view[..., prompt.shape[-2] : slots.end, :] = 0  # a mask does not hide NaN
        self._slots[seat] = self._new_slots(prompt)

    def plan(self, seats: Sequence[int], rows: Sequence[int]) -> tuple[GroupPlan, ...]:
        """Make room for each seat's rows."""
        padded = self.most_new if self._target.fixed else None
        plans = []
        for seat, count in zip(seats, rows, strict=True):
            self._fill(seat)
            plans.append(self._slots[seat].admit(count, padded))
        return self.memory.plan(seats, plans)

    def trial_plan(self, seats: Sequence[int]) -> tuple[GroupPlan, ...]:
        """A plan that is not remembered. It writes each seat's first `most_new` slots, which must be put back."""
        plan = SeatPlan(np.arange(self.most_new), np.arange(self.most_new + self._kept))
        return self.memory.plan(seats, [plan] * len(seats))

    def _new_slots(self, prompt: Tensor) -> Slots:
        return Slots(prompt.shape[-2], self._kept, self.most_new, newest_first=self._newest_first)

    def _fill(self, seat: int) -> None:
        if seat in self._unfilled:
            view, prompt = self.memory.views[seat], self._prompts[seat]
            view[..., : prompt.shape[-2], :] = prompt
            view[..., prompt.shape[-2] :, :] = 0
            self._unfilled.remove(seat)
