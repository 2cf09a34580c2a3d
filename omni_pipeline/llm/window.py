"""A decoder's sliding window: a prompt that stays, then whole units that leave oldest first."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from omni_pipeline.errors import ContextError
from omni_pipeline.llm.decoder import Output, Position
from omni_pipeline.llm.sampling import DrawRules
from omni_pipeline.llm.seat import Seat
from omni_pipeline.runtime.batch import Computing

# Each eviction rotates every later key, so it frees enough to be rare. The makers go from 4000 to 3500.
_REFILL = 7 / 8


def require_context(capacity: int, needed: int) -> None:
    if needed > capacity:
        raise ContextError(f"a context of {capacity} positions is too small: this needs {needed}; raise -c")


class _Guess(NamedTuple):
    """A token that is in the seat before it has been drawn."""

    token: int
    output: Output


class Window:
    """Keeps account of everything fed through it. Whatever the seat holds before the first unit is the prompt."""

    def __init__(self, seat: Seat) -> None:
        self._seat = seat
        self._units: deque[int] = deque()  # their lengths
        self._held: list[Position] = []
        self._guess: _Guess | None = None

    @property
    def length(self) -> int:
        """Held positions included, and a guess left out."""
        if self._guess is not None:
            return self._seat.length - 1
        return self._seat.length + len(self._held)

    def begin_unit(self, most: int) -> None:
        """Begin a unit of up to `most` positions. The newest unit is evicted only if nothing else will do."""
        self._take_guess_back()
        capacity = self._seat.capacity
        prompt = self.length - sum(self._units)
        require_context(capacity, prompt + most)
        excess = self.length + most - capacity
        if excess > 0:
            wanted = excess + (capacity - prompt) * (1 - _REFILL)
            evicted = 0
            while len(self._units) > 1 and evicted < wanted:
                evicted += self._units.popleft()
            if evicted < excess:
                evicted += self._units.popleft() - len(self._take_held())
            self._seat.forget(prompt, evicted)
        self._units.append(0)

    def hold(self, positions: Sequence[Position]) -> None:
        """Add positions whose output is not needed yet. They ride with the next step, which saves a pass."""
        self._take_guess_back()
        self._held += positions
        self._units[-1] += len(positions)

    def feed(self, positions: Sequence[Position], *, logits: bool = True, hidden: bool = False) -> Computing[Output]:
        self.hold(positions)
        return self._seat.feed(self._take_held(), logits=logits, hidden=hidden)

    def feed_and_guess(self, positions: Sequence[Position], token: int) -> Computing[Output]:
        """`feed`, with the token that is likely to come next in the same pass. If it does, `feed_token` is free."""
        self.hold(positions)
        if not self._seat.takes_guess(len(self._held)):
            return (yield from self.feed([]))
        output = yield from self._seat.feed([*self._take_held(), token], hidden=True, guessed=True)
        self._guess = _Guess(token, Output(output.logits, output.hidden))
        return Output(output.logits_before_guess)

    def feed_token(self, token: int) -> Computing[Output]:
        """Its logits and its hidden state."""
        guess = self._guess
        if guess is None or guess.token != token:
            return (yield from self.feed([token], hidden=True))
        self._guess = None
        self._units[-1] += 1
        return guess.output

    def generate(self, rules: DrawRules, recent: Sequence[int], uniforms: NDArray[np.float64]) -> Computing[list[int]]:
        """Draw tokens after what is held. The last of them is held in turn, unless it is the stop token."""
        self._take_guess_back()
        tokens = yield from self._seat.generate(self._take_held(), rules, recent, uniforms)
        self._units[-1] += len(tokens) - 1
        if tokens[-1] != rules.stop:
            self.hold(tokens[-1:])
        return tokens

    def _take_guess_back(self) -> None:
        if self._guess is not None:
            self._seat.forget(self._seat.length - 1, 1)
            self._guess = None

    def _take_held(self) -> list[Position]:
        held, self._held = self._held, []
        return held
