"""llama.cpp takes `<think>` and its like for tokens even when it is told to parse no special ones."""

from __future__ import annotations

import re

import gguf
import numpy as np

from omni_pipeline.weights.gguf_file import GgufFile


class Tags:
    """The tokens that a vocabulary calls user-defined, less those that only spell white space or words."""

    def __init__(self, file: GgufFile) -> None:
        kinds = np.asarray(file.meta.get("tokenizer.ggml.token_type", ()))
        spellings = file.key("tokenizer.ggml.tokens")
        defined = (spellings[index] for index in np.flatnonzero(kinds == gguf.TokenType.USER_DEFINED))
        self.names: list[str] = [name for name in defined if len(name) > 1 and name[0] in "<["]
        rests = "|".join(re.escape(name[1:]) for name in self.names) or "(?!)"
        self._cuts = re.compile(rf"(?<=[<\[])(?={rests})")

    def split(self, text: str) -> list[bytes]:
        """The text in parts that hold no whole tag, to be tokenized one by one."""
        return [part.encode(errors="replace") for part in self._cuts.split(text)]
