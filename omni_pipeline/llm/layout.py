"""How a history of messages becomes a prompt."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from omni_pipeline.inputs import Opening, Request
from omni_pipeline.llm.decoder import Position
from omni_pipeline.llm.tokenizer import Piece, Tokenizer, positions
from omni_pipeline.llm.vocabulary import Vocabulary

THINK, END_THINK = "<think>", "</think>"
_MARKUP = re.compile(r"<\|im_start\|>\w*|<\|\w+\|>")


@dataclass(frozen=True)
class Entry:
    """A message whose media have been encoded."""

    role: str
    items: Sequence[Sequence[Piece]]
    video: bool = False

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

    @abstractmethod
    def prompt(self, history: Sequence[Entry], request: Request) -> list[Position]:
        """Everything up to the reply's first token. If the request thinks, that is a thought's."""

    @abstractmethod
    def markup(self, text: str) -> list[int]:
        """The tokens of a text of our own, special ones included."""

    def cue(self, request: Request) -> list[int]:
        """What stands between a thought and the answer."""
        return []

    def forbidden(self, request: Request) -> list[int]:
        """The tokens that the answer may not hold."""
        return []

    def reply(self, text: str, request: Request) -> Entry:
        """The answer as the history keeps it."""
        return Entry("assistant", [[text]])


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

    def prompt(self, history: Sequence[Entry], request: Request) -> list[Position]:
        separator = "" if any(entry.video for entry in history) else "\n"
        pieces = [] if history[0].role == "system" else self._system(request, separator)
        for entry in history:
            pieces += self._message(entry, separator)
        return positions(self._tokenizer, [*pieces, self._start, "assistant\n", *self._lead(request)])

    def markup(self, text: str) -> list[int]:
        return [int(token) for token in positions(self._tokenizer, self._ids.parse(text))]

    def _system(self, request: Request, separator: str) -> list[Piece]:
        """The conversation's own system message, for a history that has none."""
        return self._message(Entry("system", [[self._instruction]]), separator) if self._instruction else []

    def _lead(self, request: Request) -> list[Piece]:
        """What the reply is made to begin with."""
        return []

    def _message(self, entry: Entry, separator: str) -> list[Piece]:
        return [self._start, f"{entry.role}\n", *entry.joined(separator), self._end, "\n"]
