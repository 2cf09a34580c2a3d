"""The part of a transformer that one rank holds, when several compute it together."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Share:
    """By default, the whole."""

    rank: int = 0
    ranks: int = 1
    total: Callable[[Tensor], Tensor] = lambda part: part  # the sum of every rank's part

    def of(self, count: int, unit: int = 1) -> range:
        """This rank's run of `count` things. It begins at a multiple of `unit`."""
        units = -(-count // unit)
        first, end = (min(units * rank // self.ranks * unit, count) for rank in (self.rank, self.rank + 1))
        return range(first, end)
