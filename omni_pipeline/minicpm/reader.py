"""The LLM's side of reading aloud. It writes nothing: the text is fed as its reply, for the hidden states."""

from __future__ import annotations

import re
from collections.abc import Iterator

from omni_pipeline.events import Finished, Floats, Text
from omni_pipeline.inputs import Reading, Request
from omni_pipeline.llm.decoder import Position
from omni_pipeline.llm.prefix import PrefixCache
from omni_pipeline.llm.tokenizer import Tokenizer, positions
from omni_pipeline.llm.vocabulary import Vocabulary
from omni_pipeline.llm.window import require_context
from omni_pipeline.minicpm.dialogue import Words
from omni_pipeline.minicpm.prompts import reading_prompt
from omni_pipeline.runtime.batch import Computing
from omni_pipeline.runtime.stage import Drain, Lap

# In UTF-8: 100 Chinese characters or about 50 English words. Either takes some 20 s to say.
PASSAGE_BYTES = 300
# Where a passage may end, the best first: after a sentence, after a clause, after a word.
_BREAKS = (
    re.compile("[.!?][\"'\u201d\u2019)]*\\s+|[\u3002\uff01\uff1f]+[\u201d\u2019\u300d\uff09]*\\s*|\n\\s*"),
    re.compile("[,;:]\\s+|[\uff0c\uff1b\uff1a\u3001]\\s*"),
    re.compile(r"\s+"),
)


def passages(text: str) -> Iterator[str]:
    """All of the text, in parts that the TTS can say at one go. White space stays with the words before it."""
    start = 0
    while start < len(text):
        fitting = text[start : start + PASSAGE_BYTES].encode()[:PASSAGE_BYTES].decode(errors="ignore")
        end = start + len(fitting)
        if end < len(text):
            end = start + _last_break(fitting)
        while end < len(text) and text[end].isspace():
            end += 1
        yield text[start:end]
        start = end


def _last_break(text: str) -> int:
    for pattern in _BREAKS:
        if ends := [found.end() for found in pattern.finditer(text)]:
            return ends[-1]
    return len(text)


class Reader:
    """One request. Each passage has a prompt of its own, and none joins the chat's history."""

    def __init__(
        self, cache: PrefixCache, tokenizer: Tokenizer, vocabulary: Vocabulary, reference: Floats | None
    ) -> None:
        self._cache = cache
        self._tokenizer = tokenizer
        self._ids = vocabulary
        self._reference = reference
        self._prompt_tokens = 0
        self._cached_tokens = 0
        self._read_tokens = 0

    def read(self, request: Request, reading: Reading) -> Iterator[object]:
        turn = request.turn
        parts = list(passages(reading.text))
        for number, passage in enumerate(parts, 1):
            words = passage.rstrip()
            tokens = self._tokenizer.tokenize(words)
            pieces = reading_prompt(self._ids, words, reading.language, self._reference)
            prompt = positions(self._tokenizer, pieces)
            require_context(self._cache.capacity, len(prompt) + len(tokens))
            yield from self._feed_prompt(prompt, request)
            hidden = yield from self._hidden_states(tokens, request)
            if request.cut():
                break
            yield Text(text=passage, turn=turn)
            last = number == len(parts)
            yield Words(tuple(tokens), hidden, turn, request.settings, ends_unit=True, ends_turn=last, aloud=True)
        yield Text(text="", turn=turn, final=True)
        yield Drain()
        yield Finished(
            turn=turn,
            reason="interrupted" if request.cut() else "stop",
            prompt_tokens=self._prompt_tokens,
            cached_tokens=self._cached_tokens,
            reply_tokens=self._read_tokens,
            thought_tokens=0,
        )

    def _feed_prompt(self, prompt: list[Position], request: Request) -> Iterator[object]:
        chunks = self._cache.rewind(prompt, request.settings.prompt_chunk, [self._ids["<|im_end|>"]], logits=False)
        self._prompt_tokens += len(prompt)
        self._cached_tokens += self._cache.length
        for chunk in chunks:
            if request.cut():
                return
            yield from self._cache.feed_chunk(chunk, logits=False)
            yield Lap("prefill")

    def _hidden_states(self, tokens: list[int], request: Request) -> Computing[tuple[Floats, ...]]:
        """A step for each token, since a decoder gives the hidden state of its last position only."""
        states = []
        for token in tokens:
            if request.cut():
                break
            output = yield from self._cache.feed([token], logits=False, hidden=True)
            states.append(output.hidden)
        self._read_tokens += len(states)
        return tuple(states)
