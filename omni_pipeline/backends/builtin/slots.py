"""Bookkeeping for the flow's attention caches, which are written in place and never shifted."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Indexes = NDArray[np.int64]
RECENT_FRAMES = 100  # what a cache keeps beside the prompt's length


class Plan(NamedTuple):
    new: Indexes  # where the window's rows go
    places: Indexes  # for each slot up to the last in use, its place in the makers' cache; -1 if it is not in it


class Slots:
    """Attention ignores order, so only this list keeps the makers' order.

    When it grows too long, it keeps its first `prompt` entries and its last `kept`.
    """

    def __init__(self, prompt: int, kept: int, most_new: int, *, newest_first: bool) -> None:
        self._prompt, self._kept, self._newest_first = prompt, kept, newest_first
        self.capacity = prompt + kept + most_new
        self.reset()

    def reset(self) -> None:
        self._order: Indexes = np.arange(self._prompt)
        self.overwritten: set[int] = set()  # slots that no longer hold their prompt row

    def admit(self, rows: int, padded: int | None = None) -> Plan:
        """With `padded`, the plan has that many rows and covers every slot, so that its shape never changes."""
        new = np.setdiff1d(np.arange(self.capacity), self._order)[: padded or rows]
        order = np.concatenate([new[:rows], self._order] if self._newest_first else [self._order, new[:rows]])
        places = np.full(self.capacity if padded else order.max() + 1, -1)
        places[order] = np.arange(len(order))
        self._order = np.concatenate([order[: self._prompt], order[self._prompt :][-self._kept :]])
        self.overwritten.update(new[new < self._prompt].tolist())
        return Plan(new, places)
