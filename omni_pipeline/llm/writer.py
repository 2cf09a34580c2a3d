"""One reply, a token at a time: first the thought, if there is to be one, and then the answer."""

from __future__ import annotations

import codecs
from collections.abc import Iterator
from typing import NamedTuple

from omni_pipeline.events import Floats, Text
from omni_pipeline.inputs import Request
from omni_pipeline.llm.layout import END_THINK, Layout
from omni_pipeline.llm.prefix import PrefixCache
from omni_pipeline.llm.sampling import draw, finite, penalise, random_stream
from omni_pipeline.runtime.stage import Lap

_GAP = "\n\n"  # after the end of a thought


class Spoken(NamedTuple):
    """A token of the answer, and the hidden state that feeding it produced."""

    token: int
    hidden: Floats


class Writer:
    """Starts from a cache that holds the prompt, and adds `limit` tokens to it at most."""

    def __init__(self, cache: PrefixCache, layout: Layout, request: Request, limit: int) -> None:
        self._cache, self._model, self._layout, self._request, self._limit = cache, cache.model, layout, request, limit
        self._rng = random_stream(request.settings.seed, "llm", request.turn)
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._unfed: list[int] = []
        self.tokens: list[int] = []  # the forced end of a thought included, the stop token not
        self.thought_tokens = 0
        self.answer = ""
        self.stopped = False  # the model ended the reply itself

    def write(self, hidden: bool) -> Iterator[Lap | Text | Spoken]:
        if self._request.thinking:
            yield from self._think()
            self.thought_tokens = len(self.tokens)
        for token in self._draw(self._limit, self._layout.forbidden(self._request)):
            text = self._utf8.decode(self._layout.piece(token))
            self.answer += text
            yield self._text(text)
            if hidden:
                self._feed(hidden=True)
                yield Spoken(token, finite(self._model.hidden(), "the LLM's hidden state"))
        yield Text(text="", turn=self._request.turn, final=True)

    def _think(self) -> Iterator[Lap | Text]:
        """The end mark is found in the text, since some models spell it in several tokens."""
        layout, budget = self._layout, self._request.thinking_budget
        end_tokens, held = layout.markup(END_THINK), ""
        for token in self._draw(self._limit if budget is None else min(budget, self._limit), []):
            held += self._utf8.decode(END_THINK.encode() if [token] == end_tokens else layout.piece(token))
            free = _before_mark(held)
            yield self._text(held[:free], thought=True)
            held = held[free:]
            if held.startswith(END_THINK):
                break
        self.answer = held[len(END_THINK) :].lstrip()  # a token may run on past the mark
        if self.answer:
            yield self._text(self.answer)
        ending = END_THINK + _GAP
        missing = "\n" + ending if not held else ending[len(held) :] if ending.startswith(held) else ""
        self._utf8.reset()
        self.stopped = False  # a stop token within a thought ends only the thought
        if not self._request.cut():
            self._add([*layout.markup(missing), *layout.cue(self._request)][: self._limit - len(self.tokens)])

    def _draw(self, limit: int, forbidden: list[int]) -> Iterator[int]:
        rules, stops = self._request.settings.sampling, self._layout.stops
        while len(self.tokens) < limit and not self._request.cut():
            self._feed()
            logits = finite(self._model.logits(), "the LLM's logits")
            logits[forbidden] = -float("inf")
            recent = self.tokens[max(len(self.tokens) - rules.repetition_window, 0) :]
            penalise(logits, list(set(recent)), rules.repetition_penalty)
            penalise(logits, list(stops), rules.length_penalty)
            token = draw(logits, self._rng, rules.temperature, rules.top_k, rules.top_p)
            self.stopped = token in stops
            if self.stopped:
                return
            self._add([token])
            yield token

    def _add(self, tokens: list[int]) -> None:
        self.tokens += tokens
        self._unfed += tokens

    def _feed(self, hidden: bool = False) -> None:
        """As late as can be, so that text is handed on first and a reply's last token costs nothing."""
        if self._unfed:
            self._cache.feed(self._model.embed(self._unfed), hidden=hidden)
            self._unfed = []

    def _text(self, text: str, thought: bool = False) -> Lap | Text:
        return Text(text=text, turn=self._request.turn, thought=thought) if text else Lap("token")


def _before_mark(text: str) -> int:
    """How much of `text` precedes the end mark, or what may become it."""
    return next(at for at in range(len(text) + 1) if END_THINK.startswith(text[at : at + len(END_THINK)]))
