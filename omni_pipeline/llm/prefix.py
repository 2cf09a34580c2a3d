"""Seats that know which prompt they hold, so that what a new prompt shares with it is not fed again."""

from __future__ import annotations

import hashlib
from collections.abc import Container, Sequence

from omni_pipeline.errors import OmniError
from omni_pipeline.llm.decoder import Decoder, Output, Position
from omni_pipeline.llm.seat import Seat
from omni_pipeline.runtime.batch import Computing

Key = int | bytes  # a token, or the digest of an embedding

_LONGEST_BATCHED_CHUNK = 64  # a longer part of a prompt goes between the live conversations' steps, not into them


class PrefixCache(Seat):
    """It outlives a conversation.

    Only whole chunks are reused, as they were fed, so on an idle engine what came before cannot change the rounding.
    """

    def __init__(self, decoder: Decoder, number: int) -> None:
        super().__init__(decoder, number)
        self._chunks: list[list[Key]] = []  # the cache begins with these

    def rewind(
        self, prompt: Sequence[Position], size: int, ends: Container[int] = (), *, logits: bool
    ) -> list[Sequence[Position]]:
        """Keep only what `prompt` begins with, and return the rest of it in chunks for `feed_chunk`.

        A chunk has `size` positions, or stops at one of `ends`. For its `logits`, the last is always fed anew.
        """
        chunks = _split(prompt, size, ends)
        reusable = chunks[:-1] if logits else chunks
        del self._chunks[_shared_length(self._chunks, [_keys(chunk) for chunk in reusable]) :]
        kept = sum(map(len, self._chunks))
        if not kept or (self.length > kept and not self.known_finite):  # forgetting would only mask a NaN
            self.clear()
        else:
            try:
                self.forget(kept, self.length - kept)
            except OmniError:  # a recurrent model's state cannot be wound back
                self.clear()
        return chunks[len(self._chunks) :]

    def feed_chunk(self, chunk: Sequence[Position], *, logits: bool) -> Computing[Output]:
        output = yield from self.feed(chunk, logits=logits, apart=len(chunk) > _LONGEST_BATCHED_CHUNK)
        self._note_chunk(chunk)
        return output

    def slide(self, before: Sequence[Position], after: Sequence[Position]) -> None:
        """The prompt has lost an old round. Here the later ones are fed again, as if it had never been."""

    def clear(self) -> None:
        super().clear()
        self._chunks = []

    def _note_chunk(self, chunk: Sequence[Position]) -> None:
        self._chunks.append(_keys(chunk))


class RollingCache(PrefixCache):
    """For one live conversation, which cannot wait for anything to be fed twice.

    It reuses every position that it holds, its own replies included, and slides past an old round.
    """

    def __init__(self, decoder: Decoder, number: int) -> None:
        super().__init__(decoder, number)
        self._held: list[Key] = []

    def rewind(
        self, prompt: Sequence[Position], size: int, ends: Container[int] = (), *, logits: bool
    ) -> list[Sequence[Position]]:
        kept = _shared_length(self._held, _keys(prompt[:-1] if logits else prompt))
        self.forget(kept, self.length - kept)
        return _split(prompt[kept:], size, ends=())

    def feed(
        self,
        positions: Sequence[Position],
        *,
        logits: bool = True,
        hidden: bool = False,
        guessed: bool = False,
        apart: bool = False,
    ) -> Computing[Output]:
        self._held += _keys(positions)
        return super().feed(positions, logits=logits, hidden=hidden, guessed=guessed, apart=apart)

    def _note_chunk(self, chunk: Sequence[Position]) -> None:
        """Positions are kept one by one, not by the chunk."""

    def slide(self, before: Sequence[Position], after: Sequence[Position]) -> None:
        old = _keys(before)
        first = _shared_length(old, _keys(after))
        count = len(before) - len(after)
        if _shared_length(self._held, old) >= first + count:
            self.forget(first, count)

    def forget(self, first: int, count: int) -> None:
        super().forget(first, count)
        del self._held[first : first + count]


def _split(prompt: Sequence[Position], size: int, ends: Container[int]) -> list[Sequence[Position]]:
    chunks = []
    start = 0
    for end, position in enumerate(prompt, 1):
        if end in (start + size, len(prompt)) or (isinstance(position, int) and position in ends):
            chunks.append(prompt[start:end])
            start = end
    return chunks


def _keys(positions: Sequence[Position]) -> list[Key]:
    return [each if isinstance(each, int) else hashlib.sha256(each.tobytes()).digest() for each in positions]


def _shared_length(one: Sequence[object], other: Sequence[object]) -> int:
    for index, (mine, theirs) in enumerate(zip(one, other, strict=False)):
        if mine != theirs:
            return index
    return min(len(one), len(other))
