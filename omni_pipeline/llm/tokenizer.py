"""Text to tokens. A backend supplies a tokenizer beside each language model's decoder."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import Protocol

import numpy as np

from omni_pipeline.events import Floats
from omni_pipeline.llm.decoder import Position

Piece = str | int | Floats  # plain text, a token, or [n, width] embeddings


class Tokenizer(Protocol):
    def tokenize(self, text: str) -> list[int]:
        """Plain text: nothing in it becomes a control token."""


class TemplateTokenizer(Tokenizer, Protocol):
    """What it takes to follow the chat template of a model that we know nothing else about."""

    bos: int  # -1 if there is none, like `eos`
    eos: int
    wants_bos: bool

    @property
    def stops(self) -> frozenset[int]:
        """The tokens that end a reply."""

    @property
    def control_names(self) -> list[str]: ...

    def markup(self, text: str) -> list[int]:
        """Unlike `tokenize`, this takes the names of special tokens for those tokens."""

    def piece(self, token: int) -> bytes:
        """A token's text, which may be part of a character. A control token has none."""

    def name(self, token: int) -> str:
        """A token as a template spells it."""


def positions(tokenizer: Tokenizer, pieces: Iterable[Piece]) -> list[Position]:
    """Neighbouring texts are tokenized as one, and nothing in them becomes a special token."""
    found: list[Position] = []
    for is_text, group in itertools.groupby(pieces, lambda piece: isinstance(piece, str)):
        if is_text:
            found += tokenizer.tokenize("".join(map(str, group)))
            continue
        for piece in group:
            found.extend(piece if isinstance(piece, np.ndarray) else [int(piece)])
    return found
