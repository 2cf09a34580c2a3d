"""A duplex conversation as text, and the LLM's cache of it."""

from __future__ import annotations

import codecs
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from omni_pipeline.errors import ContextError
from omni_pipeline.lite.playback import Reply
from omni_pipeline.llm.sampling import draw, finite, penalise, random_stream
from omni_pipeline.llm.vocabulary import Vocabulary
from omni_pipeline.minicpm.interfaces import LanguageModel
from omni_pipeline.settings import Settings

SYSTEM_PROMPT = "You are a helpful voice assistant. Answer in plain spoken English. Keep facts to one sentence."
_MOST_TOKENS = 256  # in one reply: about a minute of speech
_FINISH_FROM = 200  # from here on, a reply stops at the end of a sentence
_LEAST_QUESTION = 32


@dataclass
class _Exchange:
    question: str
    reply: Reply


class Chat:
    """The cache is brought in line with the history before each answer, so unheard words leave it."""

    def __init__(self, model: LanguageModel, vocabulary: Vocabulary, instruction: str) -> None:
        self._model, self._vocabulary = model, vocabulary
        self._start, self._end = vocabulary["<|im_start|>"], vocabulary["<|im_end|>"]
        self._system = self._message("system", instruction)
        self._cue = [self._start, *model.tokenize("assistant\n")]
        self._room = model.capacity - len(self._system) - len(self._cue) - _MOST_TOKENS
        if self._room < _LEAST_QUESTION:
            needed = model.capacity - self._room + _LEAST_QUESTION
            raise ContextError(f"a context of {model.capacity} positions is too small: this needs {needed}; raise -c")
        self._history: list[_Exchange] = []
        self._cached: list[int] = []
        model.reset()
        self._feed(self._system, logits=False)

    def ask(self, question: str, reply: Reply) -> None:
        """Feed everything up to the start of the answer."""
        if self._history and not self._history[-1].reply.heard:  # the user had only paused
            question = f"{self._history.pop().question} {question}"
        while len(asked := self._message("user", question)) > self._room:
            question = question[len(question) // 8 + 1 :]
        past = [
            self._message("user", each.question) + self._message("assistant", each.reply.heard)
            for each in self._history
        ]
        while sum(map(len, past)) + len(asked) > self._room:
            del self._history[0]
            self._evict(past.pop(0))
        self._history.append(_Exchange(question, reply))

        wanted = [token for part in (self._system, *past, asked, self._cue) for token in part]
        pairs = zip(self._cached, wanted[:-1], strict=False)
        same = next(
            (index for index, (old, new) in enumerate(pairs) if old != new), min(len(self._cached), len(wanted) - 1)
        )
        self._forget(same, len(self._cached) - same)
        self._feed(wanted[same:])

    def answer(self, reply: Reply, settings: Settings) -> Iterator[str]:
        """The answer's text, a token at a time, until it ends or the reply is cut off."""
        rules, rng = settings.sampling, random_stream(settings.seed, "llm", reply.turn)
        decoder = codecs.getincrementaldecoder("utf-8")("ignore")
        tokens: list[int] = []
        text = ""
        while len(tokens) < _MOST_TOKENS and not reply.cut_off:
            logits = finite(self._model.logits(), "the LLM's logits")
            penalise(logits, np.unique(tokens[::-1][: rules.repetition_window]).tolist(), rules.repetition_penalty)
            token = draw(logits, rng, rules.temperature, rules.top_k, rules.top_p)
            piece = self._vocabulary.piece(token)
            if not piece or (len(tokens) >= _FINISH_FROM and text.endswith((".", "!", "?")) and piece[:1].isspace()):
                return
            text = decoder.decode(piece)
            yield text
            tokens.append(token)
            self._feed([token])

    def _message(self, role: str, text: str) -> list[int]:
        return [self._start, *self._model.tokenize(f"{role}\n{text}"), self._end, *self._model.tokenize("\n")]

    def _evict(self, oldest: list[int]) -> None:
        """Slide the cache, so that the later exchanges need not be fed again."""
        first = len(self._system)
        if self._cached[first : first + len(oldest)] == oldest:
            self._forget(first, len(oldest))

    def _forget(self, first: int, count: int) -> None:
        if count:
            self._model.forget(first, count)
            del self._cached[first : first + count]

    def _feed(self, tokens: list[int], logits: bool = True) -> None:
        self._model.feed(self._model.embed(tokens), logits=logits)
        self._cached += tokens
