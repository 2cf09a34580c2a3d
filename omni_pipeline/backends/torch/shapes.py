"""Which feeds share a pass, and the few shapes that passes are padded to so that each can be a graph."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

# A token; a unit of sound, or a chunk's words; a unit with a picture, which has 79 positions.
_LENGTHS = (1, 16, 96)
# Attention reads a whole span, so a short cache gets a short one.
_SPANS = (512, 2048, 8192, 32768)
_ROWS = (1, 2, 4, 8, 16, 32, 64, 128)
MOST_POSITIONS = 1024  # in one pass, padding included
# This many positions take about as long as reading the weights once, so padding up to them is free.
_FREE_ON_CPU, _FREE_ON_DEVICE = 8, 128


class Shape(NamedTuple):
    rows: int
    length: int
    span: int


class Shapes:
    """Unless they are `fixed`, a pass has just the shape that it needs."""

    def __init__(self, seats: int, longest: int, capacity: int, fixed: bool) -> None:
        self.longest = longest
        self._fixed = fixed
        self._rows = _up_to(_ROWS, seats)
        self._lengths = _up_to(_LENGTHS, longest)
        self._spans = _up_to(_SPANS, capacity)

    def __iter__(self) -> Iterator[Shape]:
        """Every fixed shape that `fit` can give for a group, from the largest down."""
        for span, rows, length in itertools.product(self._spans[::-1], self._rows[::-1], self._lengths[::-1]):
            if rows * length <= MOST_POSITIONS:
                yield Shape(rows, length, span)

    def fit(self, rows: int, length: int, span: int) -> Shape:
        if not self._fixed:
            return Shape(rows, length, span)
        return Shape(_round_up(rows, self._rows), _round_up(length, self._lengths), _round_up(span, self._spans))

    def groups(self, lengths: Sequence[int]) -> list[list[int]]:
        """The indexes of the feeds in each pass. A feed joins longer ones unless a pass of its own costs less."""
        free = _FREE_ON_DEVICE if self._fixed else _FREE_ON_CPU
        groups: list[list[int]] = []
        for index in sorted(range(len(lengths)), key=lambda each: -lengths[each]):
            if groups:
                joined = self.fit(len(groups[-1]) + 1, lengths[groups[-1][0]], 1)
                padding = joined.length - self.fit(1, lengths[index], 1).length
                if joined.rows * joined.length <= MOST_POSITIONS and padding * (joined.rows - 1) <= free:
                    groups[-1].append(index)
                    continue
            groups.append([index])
        return groups


def _up_to(sizes: Sequence[int], largest: int) -> list[int]:
    return [*(size for size in sizes if size < largest), largest]


def _round_up(wanted: int, sizes: Sequence[int]) -> int:
    return next(size for size in sizes if size >= wanted)
