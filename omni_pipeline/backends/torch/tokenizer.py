"""A GGUF file's byte-level BPE on the `tokenizers` library. It gives llama.cpp's tokens."""

from __future__ import annotations

import re
from collections.abc import Iterable

import tokenizers
from gguf import TokenType
from tokenizers import models, pre_tokenizers

from omni_pipeline.backends.tags import Tags
from omni_pipeline.backends.torch.dimensions import unsupported
from omni_pipeline.llm.vocabulary import SPELLING
from omni_pipeline.weights.gguf_file import GgufFile

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
_QWEN2 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_LLAMA3 = "llama-bpe"
# By `tokenizer.ggml.pre`: the patterns that cut a text into words, one after the other.
_WORDS = {
    "gpt-2": [_GPT2],
    "smollm": [r"\p{N}", _GPT2],
    "qwen2": [_QWEN2],
    _LLAMA3: [_QWEN2.replace(r"|\p{N}|", r"|\p{N}{1,3}|")],
}
_ENDS = ("<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>")
_NEXT_FILE = ("<|fim_pad|>", "<|repo_name|>", "<|file_sep|>", "<reponame>")  # these end a reply too
_BYTES = {character: byte for byte, character in SPELLING.items()}


class BpeTokenizer:
    """A `TemplateTokenizer`."""

    def __init__(self, file: GgufFile) -> None:
        model, family = file.key("tokenizer.ggml.model"), file.meta.get("tokenizer.ggml.pre", "default")
        if model != "gpt2" or family not in _WORDS:
            raise unsupported(file, f"the tokenizer {model} ({family}), only byte-level BPE for {', '.join(_WORDS)}")
        self._spellings: list[str] = file.key("tokenizer.ggml.tokens")
        self._kinds: list[int] = file.key("tokenizer.ggml.token_type").tolist()
        self._ids = {spelling: token for token, spelling in enumerate(self._spellings)}
        self._bpe = _bpe(self._ids, file.key("tokenizer.ggml.merges"), family)
        self._tags = Tags(file)

        self.bos = int(file.meta.get("tokenizer.ggml.bos_token_id", -1))
        self.eos = int(file.meta.get("tokenizer.ggml.eos_token_id", -1))
        self.wants_bos = bool(file.meta.get("tokenizer.ggml.add_bos_token", family == _LLAMA3))
        stops = [int(file.meta.get(f"tokenizer.ggml.{name}_token_id", -1)) for name in ("eos", "eot", "eom")]
        stops += [self._ids.get(name, -1) for name in _ENDS + _NEXT_FILE]
        self.stops = frozenset(stops) - {-1}

        controls, defined = self._of_kind(TokenType.CONTROL), self._of_kind(TokenType.USER_DEFINED)
        self.control_names = [*controls, *self._tags.names]
        self._whole_in_text = _any_of(defined)
        self._whole_in_markup = _any_of([*controls, *defined, *self._of_kind(TokenType.UNKNOWN)])

    def tokenize(self, text: str) -> list[int]:
        return [token for part in self._tags.split(text) for token in self._encode(part, self._whole_in_text)]

    def markup(self, text: str) -> list[int]:
        return self._encode(text.encode(errors="replace"), self._whole_in_markup)

    def piece(self, token: int) -> bytes:
        if self._kinds[token] == TokenType.NORMAL:
            return spelled_bytes(self._spellings[token])
        return self._spellings[token].encode() if self._kinds[token] == TokenType.USER_DEFINED else b""

    def name(self, token: int) -> str:
        if token < 0:
            return ""
        return self.piece(token).decode(errors="replace") or self._spellings[token]

    def _of_kind(self, kind: int) -> list[str]:
        return [spelling for spelling, own in zip(self._spellings, self._kinds, strict=True) if own == kind]

    def _encode(self, data: bytes, whole: re.Pattern[str]) -> list[int]:
        tokens: list[int] = []
        for index, part in enumerate(whole.split(data.decode())):
            is_match = index % 2
            tokens += [self._ids[part]] if is_match else self._bpe.encode(part).ids
        return tokens


def spelled_bytes(spelling: str) -> bytes:
    """The bytes behind a byte-level token."""
    return bytes(_BYTES.get(character, ord("?")) for character in spelling)


def _bpe(ids: dict[str, int], merges: Iterable[str], family: str) -> tokenizers.Tokenizer:
    pairs = [(left, right) for left, _, right in (merge.partition(" ") for merge in merges)]
    # The library refuses a merge that names a token which the vocabulary lacks.
    pairs = [(left, right) for left, right in pairs if left in ids and right in ids and left + right in ids]
    bpe = tokenizers.Tokenizer(models.BPE(ids, pairs, ignore_merges=family == _LLAMA3))
    splits = [pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated") for pattern in _WORDS[family]]
    spell = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    bpe.pre_tokenizer = pre_tokenizers.Sequence([*splits, spell])
    return bpe


def _any_of(names: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(filter(None, names), key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
