"""The makers' samplers: for the LLM's tokens in duplex, and for the TTS's codes."""

from __future__ import annotations

import math
from collections import Counter, deque
from collections.abc import Sequence

import numpy as np

from omni_pipeline.events import Floats
from omni_pipeline.llm.sampling import draw, finite, penalise
from omni_pipeline.llm.vocabulary import Vocabulary
from omni_pipeline.minicpm.bundle import END_CODE
from omni_pipeline.settings import Sampling

_CODE_WINDOW = 16
_CHAT_TOP_P, _CHAT_TOP_K, _CHAT_LEAST = 0.85, 25, 3


class TokenSampler:
    def __init__(self, rules: Sampling, vocabulary: Vocabulary, unspeakable: list[int], rng: np.random.Generator):
        self._rules, self._rng = rules, rng
        self._chunk_eos, self._turn_eos = vocabulary["<|chunk_eos|>"], vocabulary["<|turn_eos|>"]
        self._listen = vocabulary["<|listen|>"]
        self._forbidden = np.array([self._chunk_eos, vocabulary["<|tts_pad|>"], *unspeakable])
        self._recent: deque[int] = deque(maxlen=rules.repetition_window)

    def follow(self, rules: Sampling) -> None:
        """Take other rules, keeping the random stream and the recent tokens."""
        if rules != self._rules:
            self._rules, self._recent = rules, deque(self._recent, rules.repetition_window)

    def __call__(self, logits: Floats) -> int:
        rules = self._rules
        if self._ends_chunk(finite(logits, "the LLM's logits")):
            return self._chunk_eos
        logits = logits.copy()
        logits[self._forbidden] = -np.inf
        logits[list(set(self._recent))] /= rules.repetition_penalty  # whatever the sign, as the makers do
        penalise(logits, [self._turn_eos], rules.length_penalty)
        logits[self._listen] += math.log(rules.listen_prob_scale)
        token = draw(logits, self._rng, rules.temperature, rules.top_k, rules.top_p)
        self._recent.append(token)
        return token

    def _ends_chunk(self, logits: Floats) -> bool:
        """The makers draw from the raw logits and keep only `<|chunk_eos|>`: a coin with its probability."""
        if self._rules.temperature == 0:
            return int(logits.argmax()) == self._chunk_eos
        weights = np.exp(np.maximum(logits - logits.max(), -60))  # the floor avoids slow denormal numbers
        return bool(self._rng.random() * weights.sum() < weights[self._chunk_eos])


def sample_code(logits: Floats, chunk: Sequence[int], may_end: bool, rules: Sampling, rng: np.random.Generator) -> int:
    logits = _penalised(logits, chunk, rules)
    if not may_end:
        logits[END_CODE] = -np.inf
    return draw(logits, rng, rules.tts_temperature)


def sample_chat_code(logits: Floats, reply: Sequence[int], rules: Sampling, rng: np.random.Generator) -> int:
    """Top-p comes first here, over the whole distribution, and then top-k."""
    logits = _penalised(logits, reply, rules)
    scores = np.sort(logits)[::-1].astype(np.float64)
    total = np.cumsum(np.exp((scores - scores[0]) / (rules.tts_temperature or 1)))
    nucleus = int(np.searchsorted(total, _CHAT_TOP_P * total[-1])) + 1
    return draw(logits, rng, rules.tts_temperature, min(max(nucleus, _CHAT_LEAST), _CHAT_TOP_K))


def _penalised(logits: Floats, codes: Sequence[int], rules: Sampling) -> Floats:
    logits = finite(logits, "the TTS's logits").copy()
    seen = Counter(codes[-_CODE_WINDOW:])
    penalise(logits, list(seen), np.array([rules.tts_repetition_penalty**n for n in seen.values()], np.float32))
    return logits
