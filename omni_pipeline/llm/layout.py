"""How a history of messages becomes a prompt."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from omni_pipeline.events import Tool, ToolCall
from omni_pipeline.inputs import Opening, Request
from omni_pipeline.llm.calls import COMMON_FORMAT, CallFormat, Spelling
from omni_pipeline.llm.decoder import Position
from omni_pipeline.llm.grammar import Constraint, lexicon_of
from omni_pipeline.llm.tokenizer import Piece, Tokenizer, positions
from omni_pipeline.llm.tool_prompt import describe_schema, describe_tools
from omni_pipeline.llm.vocabulary import Vocabulary

THINK, END_THINK = "<think>", "</think>"
_MARKUP = re.compile(r"<\|im_start\|>\w*|<\|\w+\|>")
TAG = re.compile(r"(<[^<>]+>|\[\w+\])")
_CALL_TAG = re.compile(r"(</?tool_call>)")


@dataclass(frozen=True)
class Entry:
    """A message whose media have been encoded."""

    role: str
    items: Sequence[Sequence[Piece]]
    video: bool = False
    calls: Sequence[ToolCall] = ()

    def joined(self, separator: str = "\n") -> list[Piece]:
        pieces: list[Piece] = []
        for item in self.items:
            pieces += [separator, *item]
        return pieces[1:]


def text_entries(request: Request) -> list[Entry]:
    """The messages of a request that holds only text."""
    return [Entry(role, [[part] for part in parts if isinstance(part, str)]) for role, parts in request.messages]


class Layout(ABC):
    stops: frozenset[int]  # each of these ends a reply
    piece: Callable[[int], bytes]  # a token's text, which may be part of a character
    _tokenizer: Tokenizer
    _instruction: str  # the system prompt of a history that has none

    @property
    def call_format(self) -> CallFormat:
        return COMMON_FORMAT

    def lay_out(self, history: Sequence[Entry], request: Request) -> list[Position]:
        """As `prompt`, for a history that may hold calls and results, and a request with tools or a schema."""
        history = self._with_calls_as_text(history)
        form = request.form
        if form.tools and (tools := self._describe_tools(form.tools)):
            history = self._with_note(history, self.spell(tools, _CALL_TAG))
        if form.schema is not None:
            history = self._with_note(history, [describe_schema(form.schema)])
        return self.prompt(history, request)

    @abstractmethod
    def prompt(self, history: Sequence[Entry], request: Request) -> list[Position]:
        """Everything up to the reply's first token. If the request thinks, that is a thought's."""

    @abstractmethod
    def markup(self, text: str) -> list[int]:
        """The tokens of a text of our own, special ones included."""

    def spell(self, text: str, tags: re.Pattern[str] = TAG) -> Spelling:
        """A text of our own, in which each tag that is a token without text has become that token."""
        spelling: Spelling = []
        for part in filter(None, tags.split(text)):
            token = self.markup(part)[-1] if tags.fullmatch(part) else None
            spelling.append(part if token is None or self.piece(token) else token)
        return spelling

    def constraint(self, grammar: str, vocabulary_size: int) -> Constraint:
        return Constraint(lexicon_of(self._tokenizer, self.piece, vocabulary_size, self.stops), grammar, self.stops)

    def cue(self, request: Request) -> list[int]:
        """What stands between a thought and the answer."""
        return []

    def forbidden(self, request: Request) -> list[int]:
        """The tokens that the answer may not hold."""
        return []

    def reply(self, text: str, request: Request) -> Entry:
        """The answer as the history keeps it."""
        return Entry("assistant", [[text]])

    def _describe_tools(self, tools: Sequence[Tool]) -> str:
        return describe_tools(tools)

    def _with_note(self, history: Sequence[Entry], note: Spelling) -> list[Entry]:
        """The history with a paragraph more in its system message."""
        if history[0].role != "system":
            history = [Entry("system", [[self._instruction]] if self._instruction else []), *history]
        system = history[0]
        paragraph = joined_texts(["\n", *note] if system.items else note)
        return [replace(system, items=[*system.items, paragraph]), *history[1:]]

    def _with_calls_as_text(self, history: Sequence[Entry]) -> Sequence[Entry]:
        """Calls become part of the assistant's message, and their results one message of the user's."""
        entries: list[Entry] = []
        for before, entry in zip([None, *history], history, strict=False):
            if entry.role != "tool":
                entries.append(self._calling(entry) if entry.calls else entry)
                continue
            earlier = entries.pop().items if before and before.role == "tool" else []
            entries.append(Entry("user", [*earlier, self._result(entry)]))
        return entries

    def _calling(self, entry: Entry) -> Entry:
        said = [item for item in entry.items if any(not isinstance(piece, str) or piece for piece in item)]
        return replace(entry, items=[*said, joined_texts(self.call_format.write(entry.calls, self.spell))], calls=())

    def _result(self, entry: Entry) -> list[Piece]:
        return joined_texts([*self.spell("<tool_response>\n"), *entry.joined(), *self.spell("\n</tool_response>")])


def joined_texts(pieces: Sequence[Piece]) -> list[Piece]:
    """Neighbouring texts as one."""
    whole: list[Piece] = []
    for is_text, group in groupby(pieces, lambda piece: isinstance(piece, str)):
        run = list(group)
        whole += ["".join(map(str, run))] if is_text else run
    return whole


def plain_instruction(opening: Opening, default: str = "") -> str:
    """The system prompt for a model that has no place for a voice, and may not know a raw prompt's special tokens."""
    chosen = opening.settings.system_prompt
    parts = [default if chosen is None else chosen, opening.settings.assistant_prompt]
    if opening.raw_prompt:
        parts = [_MARKUP.sub("", part).strip() for part in opening.raw_prompt]
    return " ".join(parts).strip()


class ChatMl(Layout):
    """`<|im_start|>`, the role, a newline, the content, `<|im_end|>`, and a newline."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: Vocabulary, instruction: str = "") -> None:
        self._tokenizer = tokenizer
        self._ids = vocabulary
        self._instruction = instruction
        self._start = vocabulary["<|im_start|>"]
        self._end = vocabulary["<|im_end|>"]
        self.stops = frozenset({self._end, vocabulary["<|endoftext|>"]})
        self.piece = vocabulary.piece

    @property
    def call_format(self) -> CallFormat:
        template = self._ids.tool_template
        if template is None or template.call_format is None:
            return super().call_format
        return replace(template.call_format, last=template.call_format.last.partition("<|im_end|>")[0])

    def prompt(self, history: Sequence[Entry], request: Request) -> list[Position]:
        separator = "" if any(entry.video for entry in history) else "\n"
        pieces = [] if history[0].role == "system" else self._system(request, separator)
        for entry in history:
            pieces += self._message(entry, separator)
        return positions(self._tokenizer, [*pieces, self._start, "assistant\n", *self._lead(request)])

    def markup(self, text: str) -> list[int]:
        return [int(token) for token in positions(self._tokenizer, self._ids.parse(text))]

    def _describe_tools(self, tools: Sequence[Tool]) -> str:
        template = self._ids.tool_template
        return (template and template.describe_tools(tools)) or super()._describe_tools(tools)

    def _system(self, request: Request, separator: str) -> list[Piece]:
        """The conversation's own system message, for a history that has none."""
        return self._message(Entry("system", [[self._instruction]]), separator) if self._instruction else []

    def _lead(self, request: Request) -> list[Piece]:
        """What the reply is made to begin with."""
        return []

    def _message(self, entry: Entry, separator: str) -> list[Piece]:
        return [self._start, f"{entry.role}\n", *entry.joined(separator), self._end, "\n"]
