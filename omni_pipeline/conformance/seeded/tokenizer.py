"""A byte-level vocabulary of our own, with MiniCPM-o's special tokens."""

from __future__ import annotations

from collections.abc import Iterable

import gguf

from omni_pipeline.llm.vocabulary import SPELLING

OFFICIAL_SIZE = 151748
_SPECIAL = {
    "<|endoftext|>": 151643,
    "<|im_start|>": 151644,
    "<|im_end|>": 151645,
    "<think>": 151667,
    "</think>": 151668,
    "<image>": 151669,
    "</image>": 151670,
    "<slice>": 151679,
    "</slice>": 151680,
    "<image_id>": 151681,
    "</image_id>": 151682,
    "<unit>": 151683,
    "</unit>": 151684,
    "<|audio_start|>": 151697,
    "<|audio_end|>": 151699,
    "<|tts_bos|>": 151703,
    "<|tts_eos|>": 151704,
    "<|listen|>": 151705,
    "<|speak|>": 151706,
    "<|turn_eos|>": 151717,
    "<|chunk_eos|>": 151718,
    "<|chunk_tts_eos|>": 151721,
    "<|tts_pad|>": 151722,
}


class SeededTokenizer:
    """Bytes, then `words`, then filler. The special tokens keep their official distance from the end."""

    def __init__(self, size: int, words: Iterable[str]) -> None:
        known = list(dict.fromkeys([*SPELLING.values(), "ĊĊ", *words]))
        tokens = [*known, *(f"filler{index}" for index in range(len(known), size))]
        for name, official in _SPECIAL.items():
            tokens[official - OFFICIAL_SIZE] = name
        self.ids = {token: index for index, token in enumerate(tokens)}

    def add_to(self, meta: gguf.GGUFWriter) -> None:
        meta.add_tokenizer_model("gpt2")
        meta.add_tokenizer_pre("qwen2")
        meta.add_token_list(list(self.ids))
        kinds = gguf.TokenType
        meta.add_token_types([int(kinds.CONTROL if token in _SPECIAL else kinds.NORMAL) for token in self.ids])
        meta.add_token_merges(["Ċ Ċ"])
        meta.add_bos_token_id(self.ids["<|im_start|>"])
        meta.add_eos_token_id(self.ids["<|im_end|>"])
        meta.add_pad_token_id(self.ids["<|endoftext|>"])
        meta.add_add_bos_token(False)
