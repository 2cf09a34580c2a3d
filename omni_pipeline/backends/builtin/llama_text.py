"""Any language model that llama.cpp runs. It is fed tokens, since many scale or extend their own embeddings."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from functools import cached_property

import llama_cpp
import numpy as np

from omni_pipeline.backends.builtin.llama import LlamaDecoder
from omni_pipeline.events import Floats


class TextLlama(LlamaDecoder):
    _TAKES_TOKENS = True

    def embed(self, tokens: Sequence[int]) -> Floats:
        return np.array(tokens, np.float32).reshape(-1, 1)  # exact up to 16 million

    def markup(self, text: str) -> list[int]:
        """Unlike `tokenize`, this takes the names of special tokens for those tokens."""
        return self._tokenize(text.encode(errors="replace"), special=True)

    def piece(self, token: int, special: bool = False) -> bytes:
        """A control token has no text unless `special` asks for its name."""
        size = -llama_cpp.llama_token_to_piece(self._vocabulary, token, ctypes.create_string_buffer(1), 0, 0, special)
        text = ctypes.create_string_buffer(size)
        llama_cpp.llama_token_to_piece(self._vocabulary, token, text, size, 0, special)
        return text.raw

    def name(self, token: int) -> str:
        return self.piece(token, special=True).decode(errors="replace") if token >= 0 else ""

    @cached_property
    def stops(self) -> frozenset[int]:
        return frozenset(n for n in range(self._tokens) if llama_cpp.llama_vocab_is_eog(self._vocabulary, n))

    @cached_property
    def control_names(self) -> list[str]:
        controls = (n for n in range(self._tokens) if llama_cpp.llama_vocab_is_control(self._vocabulary, n))
        return [*map(self.name, controls), *self._tags.names]

    @property
    def bos(self) -> int:
        return int(llama_cpp.llama_vocab_bos(self._vocabulary))

    @property
    def eos(self) -> int:
        return int(llama_cpp.llama_vocab_eos(self._vocabulary))

    @property
    def wants_bos(self) -> bool:
        return bool(llama_cpp.llama_vocab_get_add_bos(self._vocabulary))
