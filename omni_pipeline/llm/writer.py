"""One reply, a token at a time: first the thought, if there is to be one, then the answer, then any calls."""

from __future__ import annotations

import codecs
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from omni_pipeline.events import Floats, Text, ToolCall
from omni_pipeline.inputs import Request
from omni_pipeline.llm.calls import CallGrammar
from omni_pipeline.llm.decoder import Output
from omni_pipeline.llm.grammar import Constraint, json_rule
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
        self.calls: list[ToolCall] = []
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
        form = self._request.form
        if form.must_call:
            begun: str | None = ""
        elif form.schema is not None:
            begun = yield from self._write_json(json_rule(form.schema))
        else:
            begun = yield from self._write_words(hidden)
        if begun is not None:
            yield from self._write_calls(begun)
        yield Text(text="", turn=self._request.turn, final=True)

    def reason(self) -> Literal["stop", "length", "interrupted"]:
        if self._request.cut():
            return "interrupted"
        return "stop" if self._stopped else "length"

    def _write_words(self, hidden: bool) -> Generator[object, None, str | None]:
        """Return the beginning of a call, if the words end in one. What may become one is held back meanwhile."""
        layout = self._layout
        mark = layout.call_format.mark if self._request.form.callable else ""
        mark_tokens = layout.markup(mark) if mark else []
        forbidden = [token for token in layout.forbidden(self._request) if token not in mark_tokens]
        held = ""
        unspoken: list[Spoken] = []
        while (token := (yield from self._draw(self._limit, forbidden))) is not None:
            held += self._utf8.decode(mark.encode() if [token] == mark_tokens else layout.piece(token))
            free = _before_mark(held, mark) if mark else len(held)
            yield self._answer_with(held[:free])
            held = held[free:]
            if mark and held.startswith(mark):
                return held if layout.call_format.first.startswith(held) else mark
            if hidden:
                yield from self._feed(hidden=True)
                unspoken.append(Spoken(token, self._output.hidden))
            if not held:
                yield from unspoken
                unspoken = []
        if held:
            yield self._answer_with(held)
        yield from unspoken
        return None

    def _write_json(self, rule: str) -> Generator[object, None, str | None]:
        """As `_write_words`, but a call can come only in the answer's place."""
        layout = self._layout
        constraint = self._constraint(f"start: {rule}")
        if self._request.form.callable:
            mark = layout.call_format.mark
            opener = layout.markup(mark)[0]
            token = yield from self._draw(self._limit, constraint=constraint, besides=[opener])
            if token is None:
                return None
            if not constraint.accepts(token):
                return layout.piece(token).decode(errors="ignore").lstrip() or mark
            constraint.take([token])
            yield self._answer_with(self._utf8.decode(layout.piece(token)))
        while (text := (yield from self._follow(constraint))) is not None:
            yield self._answer_with(text)
        return None

    def _write_calls(self, begun: str) -> Iterator[object]:
        """Only whole calls are given out, and none from a reply that was interrupted."""
        form = self._request.form
        grammar = CallGrammar(self._layout.call_format, form.callable, form.parallel, begun, self._layout.spell)
        constraint = self._constraint(grammar.lark())
        written = ""
        while (text := (yield from self._follow(constraint))) is not None:
            written += text
            yield Lap("token")
        if not self._request.cut():
            for name, arguments in dict.fromkeys(grammar.read(written)):
                self.calls.append(ToolCall(name=name, arguments=arguments, turn=self._request.turn))
        yield from self.calls

    def _constraint(self, grammar: str) -> Constraint:
        return self._layout.constraint(grammar, len(self._output.logits))

    def _follow(self, constraint: Constraint) -> Computing[str | None]:
        """The text of the next token, or of all that the grammar leaves no choice of. None at the end."""
        if constraint.complete:
            self._stopped = True
            return None
        tokens = constraint.forced()[: self._limit - len(self.tokens)]
        if tokens and not self._request.cut():
            self._add(tokens)
        elif (token := (yield from self._draw(self._limit, constraint=constraint))) is not None:
            tokens = [token]
        else:
            return None
        constraint.take(tokens)
        return self._utf8.decode(b"".join(map(self._layout.piece, tokens)))

    def _think(self) -> Iterator[object]:
        """The end mark is found in the text, since some models spell it in several tokens."""
        layout, budget = self._layout, self._request.thinking_budget
        limit = self._limit if budget is None else min(budget, self._limit)
        end_tokens = layout.markup(END_THINK)
        held = ""  # what is, or may become, the end mark
        while not held.startswith(END_THINK) and (token := (yield from self._draw(limit))) is not None:
            held += self._utf8.decode(END_THINK.encode() if [token] == end_tokens else layout.piece(token))
            free = _before_mark(held, END_THINK)
            yield self._text(held[:free], thought=True)
            held = held[free:]
        run_on = held[len(END_THINK) :].lstrip()  # a token may run on past the mark
        if run_on and self._request.form.schema is None:
            yield self._answer_with(run_on)
        self._utf8.reset()
        self._stopped = False  # a stop token within a thought ends only the thought
        if not self._request.cut():
            closing = [*layout.markup(_rest_of_ending(held)), *layout.cue(self._request)]
            self._add(closing[: self._limit - len(self.tokens)])

    def _draw(
        self,
        limit: int,
        forbidden: Sequence[int] = (),
        constraint: Constraint | None = None,
        besides: Sequence[int] = (),
    ) -> Computing[int | None]:
        """The next token, or None if there is no more to come. The constraint lets the tokens `besides` through."""
        if len(self.tokens) >= limit or self._request.cut():
            return None
        yield from self._feed()
        rules, stops = self._request.settings.sampling, self._layout.stops
        logits = self._output.logits.copy()
        logits[list(forbidden)] = -np.inf
        recent = self.tokens[max(len(self.tokens) - rules.repetition_window, 0) :]
        penalise(logits, list(set(recent)), rules.repetition_penalty)
        penalise(logits, list(stops), rules.length_penalty)
        if rules.frequency_penalty or rules.presence_penalty:
            counts = Counter(self.tokens)
            logits[list(counts)] -= rules.presence_penalty + rules.frequency_penalty * np.array(list(counts.values()))
        if constraint:
            self._constrain(logits, constraint, besides)
        token = draw(logits, self._rng.random(), rules.temperature, rules.top_k, rules.top_p)
        self._stopped = token in stops
        if self._stopped:
            return None
        self._add([token])
        return token

    def _constrain(self, logits: Floats, constraint: Constraint, besides: Sequence[int]) -> None:
        """A model that wants to stop or to hand over, which the grammar forbids, has the JSON closed for it."""
        allowed = constraint.allowed()
        allowed[list(besides)] = True
        wish = int(logits.argmax())
        if not allowed[wish] and not self._layout.piece(wish) and (way_out := constraint.way_out(allowed)) is not None:
            allowed = np.arange(len(allowed)) == way_out
        logits[~allowed] = -np.inf

    def _add(self, tokens: list[int]) -> None:
        self.tokens += tokens
        self._unfed += tokens

    def _feed(self, hidden: bool = False) -> Computing[None]:
        """As late as can be, so that text is handed on first and a reply's last token costs nothing."""
        if self._unfed:
            self._output = yield from self._seat.feed(self._unfed, hidden=hidden)
            self._unfed = []

    def _answer_with(self, text: str) -> Lap | Text:
        self.answer += text
        return self._text(text)

    def _text(self, text: str, thought: bool = False) -> Lap | Text:
        return Text(text=text, turn=self._request.turn, thought=thought) if text else Lap("token")


def _before_mark(text: str, mark: str) -> int:
    """How much of `text` precedes the mark, or what may become it."""
    return next(at for at in range(len(text) + 1) if mark.startswith(text[at : at + len(mark)]))


def _rest_of_ending(written: str) -> str:
    """What closes a thought whose end the model has written this far."""
    if not written:  # it was stopped in the middle of a line
        return "\n" + _ENDING
    if _ENDING.startswith(written):
        return _ENDING[len(written) :]
    return ""  # it has gone on into the answer
