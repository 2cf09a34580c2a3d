"""What a backend supplies to run a causal transformer: MiniCPM-o's LLM and TTS, `lite`'s LLM, or a text model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from omni_pipeline.events import Floats
from omni_pipeline.llm.sampling import DrawRules, draw_by_rules
from omni_pipeline.weights.model_file import ModelFile

Position = int | Floats  # a token, or one embedding
NOT_ASKED: Floats = np.empty(0, np.float32)


class Feed(NamedTuple):
    """Positions to append to one seat's cache, and what to compute at the last of them."""

    seat: int
    positions: Sequence[Position]
    logits: bool = True
    hidden: bool = False
    guessed: bool = False  # the last position may be taken back, so the logits at the one before are wanted too


class Output(NamedTuple):
    logits: Floats = NOT_ASKED
    hidden: Floats = NOT_ASKED  # the output of the final norm
    logits_before_guess: Floats = NOT_ASKED


class Generation(NamedTuple):
    """Positions to append to one seat's cache, and all that is needed to draw the tokens after them."""

    seat: int
    positions: Sequence[Position]
    rules: DrawRules
    recent: Sequence[int]  # the tokens drawn before, which the rules penalise
    uniforms: NDArray[np.float64]  # from 0 to 1, one for each token that may be drawn


class Decoder(Protocol):
    """Weights, and a cache in each seat. A seat appears at most once in a call."""

    seats: int
    capacity: int  # positions that each seat can hold
    nan_cause: str  # the likely cause of NaN on this device; empty if none is known

    def step(self, feeds: Sequence[Feed]) -> list[Output]:
        """NaN is returned and not raised, since it is one seat's fault alone."""

    def takes_guess(self, after: int) -> bool:
        """Whether a guess after so many positions would share their last pass. Only then may a feed end in one."""

    def generate(self, generations: Sequence[Generation]) -> list[list[int]]:
        """Draw one token or more for each seat: as many as the decoder likes to draw without the host.

        It stops after the stop token. Every token but the last is fed. No token at all means NaN in the logits.
        """

    def length(self, seat: int) -> int: ...

    def forget(self, seat: int, first: int, count: int) -> None:
        """Evict a range of positions and move the later ones back."""

    def clear(self, seat: int) -> None:
        """Empty the seat. Not even NaN may be left in it: masking multiplies by zero, which would not hide that."""

    def close(self) -> None: ...


def generate_on_host(decoder: Decoder, generations: Sequence[Generation]) -> list[list[int]]:
    """`generate` for a decoder that cannot draw: one token at a time, so that other seats can join at any step."""
    outputs = decoder.step([Feed(each.seat, each.positions) for each in generations])
    return [
        [draw_by_rules(output.logits, each.rules, each.recent, each.uniforms[0])]
        if np.isfinite(output.logits).all()
        else []
        for each, output in zip(generations, outputs, strict=True)
    ]


def input_rows(file: ModelFile, positions: Sequence[Position], table: str = "token_embd.weight") -> Floats:
    """[n, width], with each token looked up in the file."""
    looked_up = iter(file.rows(table, [each for each in positions if isinstance(each, int)]))
    return np.stack([next(looked_up) if isinstance(each, int) else each for each in positions])
