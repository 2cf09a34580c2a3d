"""A history that can pass from `lite`'s text model to the one that sees, and can go on with a reply."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from omni_pipeline.events import Text
from omni_pipeline.inputs import Request
from omni_pipeline.llm.decoder import Position
from omni_pipeline.llm.history import History
from omni_pipeline.llm.layout import Entry, Layout
from omni_pipeline.llm.prefix import PrefixCache

_ASKS_FOR_A_THING = re.compile(r"\b(?:what|which|who|where|when|how (?:many|much|old)|read|name)\b", re.IGNORECASE)
_SENTENCE_TOKENS = 16  # under a lower limit, a word or two may be all that fitted
_BARE = re.compile(r"[\w'-]+(?: [\w'-]+)?\.?")  # a word or two


class Reader(NamedTuple):
    """One language model, as one conversation uses it."""

    cache: PrefixCache
    layout: Layout


class LiteHistory(History):
    def __init__(self, text: Reader, seeing: Reader | None) -> None:
        super().__init__(*text)
        self.reader = text
        self.lead = ""  # what the next reply is made to begin with
        self._seeing = seeing

    @property
    def sees(self) -> bool:
        return self.reader is self._seeing

    def open_eyes(self) -> None:
        """From now on the model that sees answers. It reads the history from its start."""
        assert self._seeing, "an engine without vision refuses pictures"
        self.reader = self._seeing
        self._cache, self._layout = self._seeing

    def answer(self, request: Request, entries: Sequence[Entry], hidden: bool = False) -> Iterator[object]:
        results = super().answer(request, entries, hidden)
        if not self.sees or self.lead:
            return results
        question = " ".join(piece for piece in entries[-1].joined() if isinstance(piece, str))
        has_room = request.max_tokens is None or request.max_tokens >= _SENTENCE_TOKENS
        as_sentence = request.settings.speech and has_room and bool(_ASKS_FOR_A_THING.search(question))
        return _opened(results, request, as_sentence)

    def _prompt(self, request: Request) -> list[Position]:
        space = " " if self.sees and self.lead else ""  # which `_opened` took away
        return [*super()._prompt(request), *self._layout.markup(space + self.lead)]


def _opened(results: Iterator[object], request: Request, as_sentence: bool) -> Iterator[object]:
    """SmolVLM's reply without its first space.

    It likes to answer in one word, which the voice garbles when it stands alone. So that may be put `as_sentence`.
    """
    opening = ""
    for result in results:
        if not isinstance(result, Text):
            yield result
            continue
        opening = (opening + result.text).lstrip()
        bare = as_sentence and not request.cut() and _BARE.fullmatch(opening)
        if bare and result.final:
            opening = f"The answer is {opening.rstrip('. ')}."
        elif bare or not (opening or result.final):
            continue
        if opening:
            yield replace(result, text=opening, final=False)
        if result.final:
            yield result
        break
    yield from results
