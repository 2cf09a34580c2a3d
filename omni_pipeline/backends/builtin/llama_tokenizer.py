"""The tokenizer of a model that llama.cpp has loaded."""

from __future__ import annotations

import ctypes
from functools import cached_property

import llama_cpp

from omni_pipeline.backends.tags import Tags
from omni_pipeline.weights.gguf_file import GgufFile


class LlamaTokenizer:
    """A `TemplateTokenizer`, for as long as the model stays loaded."""

    def __init__(self, file: GgufFile, model: llama_cpp.llama_model_p) -> None:
        self._tags = Tags(file)
        self._vocabulary = llama_cpp.llama_model_get_vocab(model)
        self._tokens = range(llama_cpp.llama_vocab_n_tokens(self._vocabulary))
        self.bos = int(llama_cpp.llama_vocab_bos(self._vocabulary))
        self.eos = int(llama_cpp.llama_vocab_eos(self._vocabulary))
        self.wants_bos = bool(llama_cpp.llama_vocab_get_add_bos(self._vocabulary))

    @cached_property
    def stops(self) -> frozenset[int]:
        return frozenset(token for token in self._tokens if llama_cpp.llama_vocab_is_eog(self._vocabulary, token))

    @cached_property
    def control_names(self) -> list[str]:
        controls = [token for token in self._tokens if llama_cpp.llama_vocab_is_control(self._vocabulary, token)]
        return [*map(self.name, controls), *self._tags.names]

    def tokenize(self, text: str) -> list[int]:
        return [token for part in self._tags.split(text) for token in self._tokenize(part, special=False)]

    def markup(self, text: str) -> list[int]:
        return self._tokenize(text.encode(errors="replace"), special=True)

    def piece(self, token: int, special: bool = False) -> bytes:
        size = -llama_cpp.llama_token_to_piece(self._vocabulary, token, ctypes.create_string_buffer(1), 0, 0, special)
        text = ctypes.create_string_buffer(size)
        llama_cpp.llama_token_to_piece(self._vocabulary, token, text, size, 0, special)
        return text.raw

    def name(self, token: int) -> str:
        return self.piece(token, special=True).decode(errors="replace") if token >= 0 else ""

    def _tokenize(self, data: bytes, special: bool) -> list[int]:
        count = -len(data) - 1
        while count < 0:  # it then says how much room it needs
            tokens = (llama_cpp.llama_token * -count)()
            count = llama_cpp.llama_tokenize(self._vocabulary, data, len(data), tokens, len(tokens), False, special)
        return list(tokens[:count])
