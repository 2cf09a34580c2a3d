"""A decoder's sliding window: a prompt that stays, then whole units that leave oldest first."""

from __future__ import annotations

from collections import deque

import numpy as np

from omni_pipeline.errors import ContextError
from omni_pipeline.events import Floats
from omni_pipeline.llm.prefix import PrefixCache
from omni_pipeline.minicpm.interfaces import Decoder

# Each eviction rotates every later key, so it frees enough to be rare. The makers go from 4000 to 3500.
_REFILL = 7 / 8


class Window:
    """Keeps account of everything fed through it."""

    def __init__(self, decoder: Decoder | PrefixCache, prompt: int = 0) -> None:
        """The decoder's cache is to hold a prompt of this length, and nothing else."""
        self._decoder = decoder
        self._prompt = self.positions = prompt  # held rows count as positions
        self._units: deque[int] = deque()
        self._held: list[Floats] = []

    def require(self, count: int) -> None:
        capacity, needed = self._decoder.capacity, self._prompt + count
        if needed > capacity:
            raise ContextError(f"a context of {capacity} positions is too small: this needs {needed}; raise -c")

    def begin_unit(self, most: int) -> None:
        """Begin a unit of up to `most` positions. The newest unit is evicted only if nothing else will do."""
        self.require(most)
        capacity = self._decoder.capacity
        if self.positions + most > capacity:
            target = self._prompt + (capacity - self._prompt) * _REFILL
            evicted = 0
            while self._units and self.positions - evicted + most > (target if len(self._units) > 1 else capacity):
                evicted += self._units.popleft()
            self.positions -= evicted
            if not self._units:
                evicted -= sum(map(len, self._held))
                self._held = []
            self._decoder.forget(self._prompt, evicted)
        self._units.append(0)

    def hold(self, rows: Floats) -> None:
        """Add rows whose output nobody needs. They ride with the next `feed`, which saves a pass over the weights."""
        self._held.append(rows)
        self.positions += len(rows)
        self._units[-1] += len(rows)

    def feed(self, rows: Floats, *, logits: bool = True, hidden: bool = False) -> None:
        self.hold(rows)
        held, self._held = self._held, []
        self._decoder.feed(np.concatenate(held), logits=logits, hidden=hidden)
