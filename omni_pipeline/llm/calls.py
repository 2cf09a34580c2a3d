"""How a model spells its calls of tools: as text in a prompt, as a grammar, and read back."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from omni_pipeline.events import Tool, ToolCall
from omni_pipeline.llm.form import arguments_schema
from omni_pipeline.llm.grammar import json_rule

Spelling = list[str | int]  # text, and the tokens that have none


@dataclass(frozen=True)
class CallFormat:
    """A reply's calls are `first`, a name, `middle`, the arguments, then `between` and the next name, or `last`."""

    first: str
    middle: str
    between: str | None  # None: one call in a reply
    last: str

    @property
    def mark(self) -> str:
        """The start of `first`, by which a call is told from words: its tag, if it has one."""
        tag = re.match(r"<[^>]+>|\[\w+\]", self.first)
        return tag[0] if tag else self.first.rstrip(' :"')

    def write(self, calls: Sequence[ToolCall], markup: Callable[[str], Spelling]) -> Spelling:
        written: Spelling = []
        for call in calls:
            lead = (self.between or self.last + self.first) if written else self.first
            written += [*markup(lead), call.name, *markup(self.middle), call.arguments]
        return written + markup(self.last)


# The format of Hermes and Qwen, which many models have met. It is for those whose template has none.
COMMON_FORMAT = CallFormat(
    first='<tool_call>\n{"name": "',
    middle='", "arguments": ',
    between='}\n</tool_call>\n<tool_call>\n{"name": "',
    last="}\n</tool_call>",
)


class CallGrammar:
    """The rest of a reply's calls, after the part of `first` that is `written`."""

    def __init__(
        self,
        form: CallFormat,
        tools: Sequence[Tool],
        parallel: bool,
        written: str,
        spell: Callable[[str], Spelling],
    ) -> None:
        self._tools = tools
        self._first = spell(form.first.removeprefix(written))
        self._middle = spell(form.middle)
        self._between = spell(form.between) if parallel and form.between else None
        self._last = spell(form.last)

    def lark(self) -> str:
        more = "" if self._between is None else f"({_literal(self._between)} call)*"
        names = [f"{_literal([tool.name, *self._middle])} arguments_{n}" for n, tool in enumerate(self._tools)]
        rules = [f"start: {_literal(self._first)} call {more} {_literal(self._last)}", f"call: {' | '.join(names)}"]
        rules += [f"arguments_{n}: {json_rule(arguments_schema(tool))}" for n, tool in enumerate(self._tools)]
        return "\n".join(rules)

    def read(self, text: str) -> Iterator[tuple[str, str]]:
        """The name and arguments of each whole call in a text that has followed the grammar, however far."""
        middle = _text(self._middle)
        text = text.removeprefix(_text(self._first))
        while name := next((tool.name for tool in self._tools if text.startswith(f"{tool.name}{middle}{{")), None):
            text = text[len(name + middle) :]
            try:
                _, end = json.JSONDecoder().raw_decode(text)
            except ValueError:
                return
            yield name, text[:end]
            text = text[end:].removeprefix(_text(self._between or []))


def _text(spelling: Spelling) -> str:
    return "".join(part for part in spelling if isinstance(part, str))


def _literal(spelling: Spelling) -> str:
    parts = []
    for kind, group in groupby(spelling, type):
        if kind is str:
            parts.append(json.dumps(_text(list(group)), ensure_ascii=False))
        else:
            parts += [f"<[{token}]>" for token in group]
    return " ".join(parts)
