"""The makers' samplers: for the LLM's tokens in duplex, and for the TTS's codes."""

from __future__ import annotations

import math
from collections import deque
from dataclasses import replace

import numpy as np

from omni_pipeline.events import Floats
from omni_pipeline.llm.sampling import DrawRules, draw, penalise
from omni_pipeline.llm.vocabulary import Vocabulary
from omni_pipeline.minicpm.bundle import END_CODE
from omni_pipeline.settings import Sampling

_CODE_WINDOW = 16


class TokenSampler:
    def __init__(self, rules: Sampling, vocabulary: Vocabulary, unspeakable: list[int], rng: np.random.Generator):
        self._rules = rules
        self._rng = rng
        self._chunk_eos = vocabulary["<|chunk_eos|>"]
        self._turn_eos = vocabulary["<|turn_eos|>"]
        self._listen = vocabulary["<|listen|>"]
        self._forbidden = np.array([self._chunk_eos, vocabulary["<|tts_pad|>"], *unspeakable])
        self._recent: deque[int] = deque(maxlen=rules.repetition_window)

    def follow(self, rules: Sampling) -> None:
        """Take other rules, keeping the random stream and the recent tokens."""
        if rules != self._rules:
            self._rules = rules
            self._recent = deque(self._recent, rules.repetition_window)

    def __call__(self, logits: Floats) -> int:
        rules = self._rules
        if self._ends_chunk(logits):
            return self._chunk_eos
        logits = logits.copy()
        logits[self._forbidden] = -np.inf
        logits[list(set(self._recent))] /= rules.repetition_penalty  # whatever the sign, as the makers do
        penalise(logits, [self._turn_eos], rules.length_penalty)
        logits[self._listen] += math.log(rules.listen_prob_scale)
        token = draw(logits, self._rng.random(), rules.temperature, rules.top_k, rules.top_p)
        self._recent.append(token)
        return token

    def _ends_chunk(self, logits: Floats) -> bool:
        """The makers draw from the raw logits and keep only `<|chunk_eos|>`: a coin with its probability."""
        if self._rules.temperature == 0:
            return int(logits.argmax()) == self._chunk_eos
        weights = np.exp(np.maximum(logits - logits.max(), -60))  # the floor avoids slow denormal numbers
        return bool(self._rng.random() * weights.sum() < weights[self._chunk_eos])


def duplex_code_rules(sampling: Sampling, may_end: bool) -> DrawRules:
    return DrawRules(
        sampling.tts_temperature, sampling.tts_repetition_penalty, _CODE_WINDOW, END_CODE, may_stop=may_end
    )


def chat_code_rules(sampling: Sampling) -> DrawRules:
    return replace(duplex_code_rules(sampling, may_end=True), top_k=25, top_p=0.85, least=3)
