"""Bookkeeping for the DiT's attention cache, which is written in place and never shifted."""

from __future__ import annotations

from typing import NamedTuple


class Plan(NamedTuple):
    move_from: list[int]
    move_to: list[int]
    new: list[int]  # where the window's frames go
    length: int  # after the moves, slots 0 up to this hold exactly what the window attends to


class Slots:
    """Attention ignores order, so only this list keeps the makers' order: newest window first, the prompt last."""

    def __init__(self, prompt: int, kept: int) -> None:
        """The prompt's last `kept` frames stay for good; `prompt` places before them fill with new windows."""
        self._prompt, self._kept = prompt, kept
        self._order = list(range(prompt))
        self.overwritten: set[int] = set()  # slots that no longer hold their prompt frame

    def admit(self, frames: int) -> Plan:
        length = len(self._order) + frames
        free = sorted(set(range(length)) - set(self._order))
        # Only a window shorter than the one before leaves entries beyond the end.
        stranded = [slot for slot in self._order if slot >= length]
        moves = dict(zip(stranded, free, strict=False))
        new = free[len(stranded) :]
        order = new + [moves.get(slot, slot) for slot in self._order]
        self._order = order if length <= self._prompt + self._kept else order[: self._prompt] + order[-self._kept :]
        self.overwritten.update(slot for slot in free if slot < self._prompt)
        return Plan(list(moves), list(moves.values()), new, length)
