"""One conversation's cache in a decoder."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from omni_pipeline.llm.decoder import Decoder, Feed, Generation, Output, Position
from omni_pipeline.llm.sampling import DrawRules, finite, not_finite
from omni_pipeline.runtime.batch import Computing, batched


class Seat:
    """A decoder as one conversation sees it. What it computes is batched with the other seats' work."""

    def __init__(self, decoder: Decoder, number: int) -> None:
        self.capacity = decoder.capacity
        self.known_finite = True  # an output that is finite shows that the whole cache is
        self._decoder = decoder
        self._number = number

    @property
    def length(self) -> int:
        return self._decoder.length(self._number)

    def takes_guess(self, after: int) -> bool:
        return self._decoder.takes_guess(after)

    def feed(
        self,
        positions: Sequence[Position],
        *,
        logits: bool = True,
        hidden: bool = False,
        guessed: bool = False,
        apart: bool = False,
    ) -> Computing[Output]:
        feed = Feed(self._number, positions, logits, hidden, guessed)
        try:
            output = yield from batched(self._decoder.step, feed, apart)
            finite(output.logits_before_guess, "the logits", self._decoder.nan_cause)
            finite(output.logits, "the logits", self._decoder.nan_cause)
            finite(output.hidden, "the hidden state", self._decoder.nan_cause)
        except Exception:  # which may leave half a feed in the cache, or NaN
            self.clear()
            raise
        self.known_finite = logits or hidden
        return output

    def generate(
        self, positions: Sequence[Position], rules: DrawRules, recent: Sequence[int], uniforms: NDArray[np.float64]
    ) -> Computing[list[int]]:
        tokens = yield from batched(
            self._decoder.generate, Generation(self._number, positions, rules, recent, uniforms)
        )
        if not tokens:
            raise not_finite("the logits", self._decoder.nan_cause)
        return tokens

    def forget(self, first: int, count: int) -> None:
        if count:
            self._decoder.forget(self._number, first, count)

    def clear(self) -> None:
        self._decoder.clear(self._number)
