"""A Hugging Face folder's own `tokenizer.json`: byte-level BPE, or SentencePiece's BPE with byte tokens."""

from __future__ import annotations

import re
from typing import Any

import tokenizers

from omni_pipeline.backends.torch.tokenizer import spelled_bytes
from omni_pipeline.errors import OmniError
from omni_pipeline.weights.hf_folder import HfFolder

_FILE = "tokenizer.json"
_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")
_SPACE = "\u2581"  # as SentencePiece spells it


class HfTokenizer:
    """A `TemplateTokenizer`."""

    def __init__(self, folder: HfFolder) -> None:
        text = folder.read_text(_FILE)
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # the library has no class of its own
            raise OmniError(f"{folder.path / _FILE}: damaged ({str(error)[:80]}); download it again") from None
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._byte_level = "ByteLevel" in repr(self._tokenizer.decoder)
        self._added = self._tokenizer.get_added_tokens_decoder()
        self.control_names = [each.content for each in self._added.values() if each.special or each.content[0] in "<["]
        self._cuts = re.compile("|".join(_after_first(name) for name in self.control_names if len(name) > 1) or "(?!)")

        settings = folder.read_json("special_tokens_map.json", optional=True)
        settings |= folder.read_json("tokenizer_config.json", optional=True)
        self.bos = self._named(settings.get("bos_token"))
        self.eos = self._named(settings.get("eos_token"))
        self.wants_bos = False  # as in transformers, a template that wants one writes it
        generation = folder.read_json("generation_config.json", optional=True)
        stops = {self.eos, *_listed(folder.config.eos_token_id), *_listed(generation.get("eos_token_id"))}
        self.stops = frozenset(stops) - {-1}

    def tokenize(self, text: str) -> list[int]:
        return [token for part in self._cuts.split(text) for token in self.markup(part)]

    def markup(self, text: str) -> list[int]:
        text = text.encode(errors="replace").decode()  # the library refuses half a surrogate pair
        return list(self._tokenizer.encode(text, add_special_tokens=False).ids)

    def piece(self, token: int) -> bytes:
        if added := self._added.get(token):
            return b"" if added.special else str(added.content).encode()
        spelling: str = self._tokenizer.id_to_token(token) or ""  # a head is often padded past the vocabulary
        if self._byte_level:
            return spelled_bytes(spelling)
        if byte := _BYTE_TOKEN.fullmatch(spelling):
            return bytes.fromhex(byte[1])
        return spelling.replace(_SPACE, " ").encode()

    def name(self, token: int) -> str:
        if token < 0:
            return ""
        return self.piece(token).decode(errors="replace") or self._tokenizer.id_to_token(token) or ""

    def _named(self, name: Any) -> int:
        if isinstance(name, dict):
            name = name.get("content")
        token = self._tokenizer.token_to_id(name) if isinstance(name, str) else None
        return -1 if token is None else int(token)


def _after_first(name: str) -> str:
    """A pattern for the place after the first character of `name`."""
    return f"(?<={re.escape(name[0])})(?={re.escape(name[1:])})"


def _listed(tokens: object) -> list[int]:
    return [each for each in (tokens if isinstance(tokens, list) else [tokens]) if isinstance(each, int)]
