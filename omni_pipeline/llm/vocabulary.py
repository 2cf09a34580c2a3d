"""The LLM's tokens: the special ones by name, each one's bytes, and those that are never spoken."""

from __future__ import annotations

import json
import re
from functools import cached_property
from pathlib import Path

import gguf
import numpy as np

from omni_pipeline.errors import OmniError
from omni_pipeline.llm.template import ChatTemplate, has_template
from omni_pipeline.weights.gguf_file import GgufFile

_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
# Byte-level BPE spells each byte that does not print as a character from U+0100 on.
SPELLING = {byte: chr(byte) for byte in _PRINTABLE} | {
    byte: chr(256 + index) for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}
_BYTES = str.maketrans({character: chr(byte) for byte, character in SPELLING.items()})
# Round brackets in both widths, line breaks, and what a partial UTF-8 character decodes to.
_UNSPEAKABLE = re.compile("[()\uff08\uff09\r\n\ufffd]")


class Vocabulary:
    def __init__(self, file: GgufFile) -> None:
        self._file = file
        spellings, kinds = file.key("tokenizer.ggml.tokens"), file.key("tokenizer.ggml.token_type")
        is_text = (kinds == gguf.TokenType.NORMAL).tolist()
        self._special = {spellings[index]: index for index, text in enumerate(is_text) if not text}
        self._names = re.compile(f"({'|'.join(map(re.escape, sorted(self._special, key=len, reverse=True)))})")
        self._pieces: list[bytes] = [
            spelling.translate(_BYTES).encode("latin-1", "replace") if text else b""
            for spelling, text in zip(spellings, is_text, strict=True)
        ]

    def __getitem__(self, name: str) -> int:
        if name not in self._special:
            raise self._file.error(f"not MiniCPM-o 4.5's LLM: it has no {name} token")
        return self._special[name]

    @cached_property
    def tool_template(self) -> ChatTemplate | None:
        """The file's chat template, if it has one that knows tools."""
        template = ChatTemplate(self._file) if has_template(self._file) else None
        return template if template and template.call_format else None

    def parse(self, markup: str) -> list[str | int]:
        """The text, with each special token's name replaced by that token."""
        return [self._special.get(part, part) for part in self._names.split(markup) if part]

    def piece(self, token: int) -> bytes:
        """A token's text, which may be part of a character. Special tokens have none."""
        return self._pieces[token]

    def unspeakable(self, tokenizer_config: Path) -> list[int]:
        """The makers' list if their file is there, else our rule over the vocabulary."""
        if not tokenizer_config.exists():
            return [n for n, piece in enumerate(self._pieces) if _UNSPEAKABLE.search(piece.decode(errors="replace"))]
        try:
            tokens = np.array(json.loads(tokenizer_config.read_bytes())["bad_token_ids"], np.int64, ndmin=1)
        except (OSError, ValueError, KeyError, TypeError, OverflowError):
            raise OmniError(
                f"{tokenizer_config}: no bad_token_ids list in it; download it again, or remove it"
            ) from None
        if ((tokens < 0) | (tokens >= len(self._pieces))).any():
            raise OmniError(f"{tokenizer_config}: does not match the LLM, which has {len(self._pieces)} tokens")
        return [int(token) for token in tokens]
