"""SmolVLM's prompt."""

from __future__ import annotations

from collections.abc import Sequence

from omni_pipeline.inputs import Request
from omni_pipeline.lite.tool_results import ResultsInWords
from omni_pipeline.llm.decoder import Position
from omni_pipeline.llm.layout import Entry
from omni_pipeline.llm.tokenizer import Piece, Tokenizer, positions
from omni_pipeline.llm.vocabulary import Vocabulary

PICTURE_MARKS = 3  # the tokens around a picture's embeddings


class VlmLayout(ResultsInWords):
    """`<|im_start|>`, and for each message `Role:`, its content, `<end_of_utterance>` and a newline."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: Vocabulary, instruction: str = "") -> None:
        self._tokenizer = tokenizer
        self._ids = vocabulary
        self._instruction = instruction
        self._end = vocabulary["<end_of_utterance>"]
        self.stops = frozenset({self._end, vocabulary["<|im_end|>"], vocabulary["<|endoftext|>"]})
        self.piece = vocabulary.piece

    def prompt(self, history: Sequence[Entry], request: Request) -> list[Position]:
        if self._instruction and history[0].role != "system":
            history = [Entry("system", [[self._instruction]]), *history]
        pieces: list[Piece] = [self._ids["<|im_start|>"]]
        for entry in history:
            pieces += [f"{entry.role.capitalize()}:", *self._content(entry), self._end, "\n"]
        return positions(self._tokenizer, [*pieces, "Assistant:"])

    def markup(self, text: str) -> list[int]:
        return [int(token) for token in positions(self._tokenizer, self._ids.parse(text))]

    def _content(self, entry: Entry) -> list[Piece]:
        """Text follows a picture directly, and anything else after a space."""
        edge = self._ids["<fake_token_around_image>"]
        pieces: list[Piece] = []
        for piece in (piece for item in entry.items for piece in item):
            if not isinstance(piece, str):
                pieces += [edge, self._ids["<global-img>"], piece, edge]
            elif pieces and not isinstance(pieces[-1], str):
                pieces.append(piece)
            else:
                pieces.append(f" {piece.lstrip()}")
        return pieces
