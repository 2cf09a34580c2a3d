"""Groups a step's feeds into passes over the weights.

With a cache for each sequence, llama.cpp computes in one pass only neighbouring sequences with equal numbers of rows.
Padding makes such a rectangle out of any feeds, and is worth it while it costs less than another pass would.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from omni_pipeline.llm.decoder import Feed


@dataclass(frozen=True)
class Pass:
    feeds: tuple[Feed, ...]

    @property
    def seats(self) -> range:
        """Those of the feeds, and any between them."""
        numbers = [feed.seat for feed in self.feeds]
        return range(min(numbers), max(numbers) + 1)

    @property
    def length(self) -> int:
        """The rows that each of those seats gets."""
        return max(len(feed.positions) for feed in self.feeds)

    @property
    def rows(self) -> int:
        return len(self.seats) * self.length


def plan_passes(feeds: Sequence[Feed], room: Sequence[int], most_rows: int, rows_per_pass: int) -> list[Pass]:
    """`room` is each seat's free positions, which padding borrows. Reading the weights costs `rows_per_pass` rows."""
    passes: list[Pass] = []
    fed = {feed.seat: len(feed.positions) for feed in feeds}
    for feed in sorted(feeds, key=lambda feed: (len(feed.positions), feed.seat)):
        for index, planned in enumerate(passes):
            joined = Pass((*planned.feeds, feed))
            padding = joined.rows - planned.rows - len(feed.positions)
            members = {each.seat for each in joined.feeds}
            # A seat that is only padded here may have had its own feed in an earlier pass.
            left = [room[seat] if seat in members else room[seat] - fed.get(seat, 0) for seat in joined.seats]
            fits = joined.rows <= most_rows and joined.length <= min(left)
            if fits and padding <= rows_per_pass:
                passes[index] = joined
                break
        else:
            passes.append(Pass((feed,)))
    return passes
