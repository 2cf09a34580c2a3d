"""One reply, a token at a time: first the thought, if there is to be one, and then the answer."""

from __future__ import annotations

import codecs
from collections.abc import Iterator
from typing import Literal, NamedTuple

from omni_pipeline.events import Floats, Text
from omni_pipeline.inputs import Request
from omni_pipeline.llm.decoder import Output
from omni_pipeline.llm.layout import END_THINK, Layout
from omni_pipeline.llm.sampling import draw, penalise, random_stream
from omni_pipeline.llm.seat import Seat
from omni_pipeline.runtime.batch import Computing
from omni_pipeline.runtime.stage import Lap

_ENDING = END_THINK + "\n\n"  # of a thought


class Spoken(NamedTuple):
    """A token of the answer, and the hidden state that feeding it produced."""

    token: int
    hidden: Floats


class Writer:
    """Starts from a seat that holds the prompt and from the prompt's output. It adds `limit` tokens at most."""

    def __init__(self, seat: Seat, output: Output, layout: Layout, request: Request, limit: int) -> None:
        self.tokens: list[int] = []  # the forced end of a thought included, the stop token not
        self.thought_tokens = 0
        self.answer = ""
        self._seat = seat
        self._output = output
        self._layout = layout
        self._request = request
        self._limit = limit
        self._rng = random_stream(request.settings.seed, "llm", request.turn)
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._unfed: list[int] = []
        self._stopped = False  # the model ended the reply itself

    def write(self, hidden: bool) -> Iterator[object]:
        if self._request.thinking:
            yield from self._think()
            self.thought_tokens = len(self.tokens)
        forbidden = self._layout.forbidden(self._request)
        while (token := (yield from self._draw(self._limit, forbidden))) is not None:
            text = self._utf8.decode(self._layout.piece(token))
            self.answer += text
            yield self._text(text)
            if hidden:
                yield from self._feed(hidden=True)
                yield Spoken(token, self._output.hidden)
        yield Text(text="", turn=self._request.turn, final=True)

    def reason(self) -> Literal["stop", "length", "interrupted"]:
        if self._request.cut():
            return "interrupted"
        return "stop" if self._stopped else "length"

    def _think(self) -> Iterator[object]:
        """The end mark is found in the text, since some models spell it in several tokens."""
        layout, budget = self._layout, self._request.thinking_budget
        limit = self._limit if budget is None else min(budget, self._limit)
        end_tokens = layout.markup(END_THINK)
        held = ""  # what is, or may become, the end mark
        while not held.startswith(END_THINK) and (token := (yield from self._draw(limit, []))) is not None:
            held += self._utf8.decode(END_THINK.encode() if [token] == end_tokens else layout.piece(token))
            free = _before_mark(held)
            yield self._text(held[:free], thought=True)
            held = held[free:]
        self.answer = held[len(END_THINK) :].lstrip()  # a token may run on past the mark
        if self.answer:
            yield self._text(self.answer)
        self._utf8.reset()
        self._stopped = False  # a stop token within a thought ends only the thought
        if not self._request.cut():
            closing = [*layout.markup(_rest_of_ending(held)), *layout.cue(self._request)]
            self._add(closing[: self._limit - len(self.tokens)])

    def _draw(self, limit: int, forbidden: list[int]) -> Computing[int | None]:
        """The next token, or None if there is no more to come."""
        if len(self.tokens) >= limit or self._request.cut():
            return None
        yield from self._feed()
        rules, stops = self._request.settings.sampling, self._layout.stops
        logits = self._output.logits.copy()
        logits[forbidden] = -float("inf")
        recent = self.tokens[max(len(self.tokens) - rules.repetition_window, 0) :]
        penalise(logits, list(set(recent)), rules.repetition_penalty)
        penalise(logits, list(stops), rules.length_penalty)
        token = draw(logits, self._rng.random(), rules.temperature, rules.top_k, rules.top_p)
        self._stopped = token in stops
        if self._stopped:
            return None
        self._add([token])
        return token

    def _add(self, tokens: list[int]) -> None:
        self.tokens += tokens
        self._unfed += tokens

    def _feed(self, hidden: bool = False) -> Computing[None]:
        """As late as can be, so that text is handed on first and a reply's last token costs nothing."""
        if self._unfed:
            self._output = yield from self._seat.feed(self._unfed, hidden=hidden)
            self._unfed = []

    def _text(self, text: str, thought: bool = False) -> Lap | Text:
        return Text(text=text, turn=self._request.turn, thought=thought) if text else Lap("token")


def _before_mark(text: str) -> int:
    """How much of `text` precedes the end mark, or what may become it."""
    return next(at for at in range(len(text) + 1) if END_THINK.startswith(text[at : at + len(END_THINK)]))


def _rest_of_ending(written: str) -> str:
    """What closes a thought whose end the model has written this far."""
    if not written:  # it was stopped in the middle of a line
        return "\n" + _ENDING
    if _ENDING.startswith(written):
        return _ENDING[len(written) :]
    return ""  # it has gone on into the answer
