"""An LLM's cache that outlives a conversation, so that a prompt which begins like the last one is not fed again."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from omni_pipeline.errors import ContextError, OmniError
from omni_pipeline.events import Floats
from omni_pipeline.minicpm.interfaces import LanguageModel

Piece = str | int | Floats  # plain text, a token, or [n, width] embeddings
Position = int | Floats  # a token, or one embedding


def positions(model: LanguageModel, pieces: Iterable[Piece]) -> list[Position]:
    """Neighbouring texts are tokenized as one, and nothing in them becomes a special token."""
    found: list[Position] = []
    for is_text, group in itertools.groupby(pieces, lambda piece: isinstance(piece, str)):
        if is_text:
            found += model.tokenize("".join(map(str, group)))
            continue
        for piece in group:
            found.extend(piece if isinstance(piece, np.ndarray) else [int(piece)])
    return found


class PrefixCache:
    """Only whole chunks are reused, as they were fed, so what came before cannot even change the rounding."""

    def __init__(self, model: LanguageModel) -> None:
        self.model, self.capacity = model, model.capacity
        self.clear()

    def clear(self) -> None:
        self.model.reset()
        self._chunks: list[list[int | bytes]] = []  # the cache begins with these
        self._length = self.reused = 0

    def load(self, prompt: Sequence[Position], size: int, ends: Container[int] = (), *, logits: bool) -> Iterator[None]:
        """Make the cache hold `prompt` alone, pausing after each chunk: `size` positions, or up to one of `ends`."""
        chunks = list(_split(prompt, size, ends))
        keys = [[_key(position) for position in chunk] for chunk in chunks]
        pairs = zip(self._chunks, keys[:-1] if logits else keys, strict=False)
        same = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
        if not same:
            self.clear()
        del self._chunks[same:]
        self.reused = sum(map(len, self._chunks))
        if self._length > self.reused:
            try:
                self.forget(self.reused, self._length - self.reused)
            except OmniError:  # a recurrent model's state cannot be wound back
                self.clear()
        for index in range(len(self._chunks), len(chunks)):
            self.feed(self._embed(chunks[index]), logits=logits and index == len(chunks) - 1)
            self._chunks.append(keys[index])
            yield

    def feed(self, rows: Floats, *, logits: bool = True, hidden: bool = False) -> None:
        self.model.feed(rows, logits=logits, hidden=hidden)
        self._length += len(rows)

    def forget(self, first: int, count: int) -> None:
        """Evict positions that lie after the prompt."""
        self.model.forget(first, count)
        self._length -= count

    @contextmanager
    def cleared_on_failure(self) -> Iterator[None]:
        """A failure may leave half a chunk in the cache, or NaN, which masking would not hide."""
        try:
            yield
        except ContextError:
            raise
        except Exception:
            self.clear()
            raise

    def _embed(self, chunk: Sequence[Position]) -> Floats:
        rows = iter(self.model.embed([position for position in chunk if isinstance(position, int)]))
        return np.stack([next(rows) if isinstance(position, int) else position for position in chunk])


def _split(prompt: Sequence[Position], size: int, ends: Container[int]) -> Iterator[Sequence[Position]]:
    start = 0
    for end, position in enumerate(prompt, 1):
        if end in (start + size, len(prompt)) or (isinstance(position, int) and position in ends):
            yield prompt[start:end]
            start = end


def _key(position: Position) -> int | bytes:
    return position if isinstance(position, int) else hashlib.sha256(position.tobytes()).digest()
