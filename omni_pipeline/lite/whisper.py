"""Speech to text: the APM's Whisper encoder on trained weights, and Whisper's decoder."""

from __future__ import annotations

import math
import re
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from omni_pipeline.backends.builtin.layers import Target, Weights, attend, split_heads
from omni_pipeline.backends.builtin.whisper import WhisperEncoder
from omni_pipeline.events import INPUT_RATE, Floats
from omni_pipeline.lite.checkpoint import Checkpoint
from omni_pipeline.lite.models import Models, read_json, reading
from omni_pipeline.llm.sampling import finite
from omni_pipeline.llm.vocabulary import SPELLING
from omni_pipeline.minicpm.bundle import MEL_BINS
from omni_pipeline.minicpm.mel import CLIP_SAMPLES, HOP, clip_mel, whisper_filters

_EPS = 1e-5
_PEAK = 0.7  # every utterance is scaled to this
_SILENCE = -0.6  # the feature value of digital silence under speech of that level
_PADDING = INPUT_RATE // 2
_NO_SPEECH = 0.8
# Whisper often takes an accent, or a word or two, for another language. So English gets the benefit of the doubt.
_LEAST_ENGLISH = 0.1
_LEAST_FOREIGN = 0.5  # the probability of the one language that it hears instead
_TOKENS_PER_SECOND = 8  # twice the fastest speech: it only bounds a decoder that repeats itself
_BYTES = {character: byte for byte, character in SPELLING.items()}
_LANGUAGE = re.compile(r"<\|[a-z]{2,3}\|>")
_PROMPT = ("<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>")
# The encoder knows its tensors by OpenAI's names; the file has those of transformers.
_NAMES = {
    "positional_embedding": "embed_positions.weight",
    "blocks.": "layers.",
    ".attn.query": ".self_attn.q_proj",
    ".attn.key": ".self_attn.k_proj",
    ".attn.value": ".self_attn.v_proj",
    ".attn.out": ".self_attn.out_proj",
    ".attn_ln": ".self_attn_layer_norm",
    ".mlp_ln": ".final_layer_norm",
    ".mlp.0": ".fc1",
    ".mlp.2": ".fc2",
    "ln_post": "layer_norm",
}


class Transcript(NamedTuple):
    text: str
    language: str  # Whisper's code for it, such as "en" or "zh"
    confidence: float  # the geometric mean of its tokens' probabilities


class _DecoderBlock:
    def __init__(self, weights: Weights, width: int, heads: int) -> None:
        def projections(name: str) -> list[tuple[Tensor, Tensor]]:
            key = weights.tensor(f"{name}.k_proj.weight")
            return [weights.pair(f"{name}.q_proj"), (key, key.new_zeros(width)), weights.pair(f"{name}.v_proj")]

        self._heads = heads
        self._self_norm = weights.norm("self_attn_layer_norm", width, _EPS)
        self._qkv = weights.joined(*projections("self_attn"))
        self._self_out = weights.linear("self_attn.out_proj", width, width)
        self._cross_norm = weights.norm("encoder_attn_layer_norm", width, _EPS)
        query, key, value = projections("encoder_attn")
        self._query = weights.product(*query)
        self._kv = weights.joined(key, value)
        self._cross_out = weights.linear("encoder_attn.out_proj", width, width)
        self._mlp_norm = weights.norm("final_layer_norm", width, _EPS)
        self._widen = weights.linear("fc1", -1, width, gelu="erf")
        self._narrow = weights.linear("fc2", width, -1)

    def keys_and_values(self, sound: Tensor) -> Tensor:
        return split_heads(self._kv(sound), 2 * self._heads).reshape(2, self._heads, len(sound), -1)

    def __call__(self, x: Tensor, cache: Tensor, sound: Tensor, mask: Tensor) -> Tensor:
        """`cache` and `sound` are [2, heads, positions, size]; the cache ends in the places of `x`."""
        query, key, value = split_heads(self._qkv(self._self_norm(x)), 3 * self._heads).chunk(3)
        cache[0, :, -len(x) :] = key
        cache[1, :, -len(x) :] = value
        x = x + self._self_out(attend(query, cache[0], cache[1], mask))
        query = split_heads(self._query(self._cross_norm(x)), self._heads)
        x = x + self._cross_out(attend(query, sound[0], sound[1]))
        return x + self._narrow(self._widen(self._mlp_norm(x)))


class Transcriber:
    """Turns an utterance into text, and keeps nothing of it for the next.

    It encodes only the utterance, not 30 s. The decoder repeats itself unless silence follows, so that is cached.
    """

    def __init__(self, models: Models, device: torch.device) -> None:
        config = read_json(models["whisper_config"])
        tokenizer = read_json(models["whisper_tokens"])
        width = config["d_model"]
        heads = config["decoder_attention_heads"]
        layers = config["decoder_layers"]
        with reading(models["whisper"]):
            weights = Weights(Checkpoint(models["whisper"], _NAMES), Target(device))
            encoder, decoder = weights.under("encoder"), weights.under("decoder")
            self.encoder = WhisperEncoder(encoder, config["encoder_layers"], config["encoder_attention_heads"])
            self._tokens = decoder.tensor("embed_tokens.weight")
            self._positions = decoder.tensor("embed_positions.weight")
            self._blocks = [_DecoderBlock(decoder.under(f"layers.{n}"), width, heads) for n in range(layers)]
            self._norm = decoder.norm("layer_norm", width, _EPS)
            self._head = decoder.product(self._tokens)
        self._cache = self._tokens.new_zeros(layers, 2, heads, len(self._positions), width // heads)
        self._silence = self._listen(np.full((MEL_BINS, CLIP_SAMPLES // HOP), _SILENCE, np.float32))
        self._sound = self._silence.clone()  # the last utterance, and silence after it
        self._heard = 0  # that utterance's positions

        special = {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
        self._spellings = {index: spelling for spelling, index in tokenizer["model"]["vocab"].items()}
        self._prompt = [special[name] for name in _PROMPT]
        self._languages = {token: name[2:-2] for name, token in special.items() if _LANGUAGE.fullmatch(name)}
        self._end = special["<|endoftext|>"]
        self._no_speech = special["<|nocaptions|>"]
        self._suppressed = [token for token in config["suppress_tokens"] if token < self._end]
        self._filters = whisper_filters()

    def warm_up(self) -> None:
        self._logits(self._prompt, 0)

    def __call__(self, samples: Floats) -> str:
        return self.hear(samples).text

    @property
    def languages(self) -> dict[str, int]:
        """The token of each language's code."""
        return {code: token for token, code in self._languages.items()}

    def hear(self, samples: Floats, spoken: str | None = None) -> Transcript:
        """The words, written in the language in which they were spoken. `spoken` is its code, if that is known."""
        samples = np.pad(samples * (_PEAK / max(float(np.abs(samples).max()), 1e-6)), (0, _PADDING))
        heard = self._listen(clip_mel(self._filters, samples))
        length = heard.shape[3]
        self._sound[..., :length, :] = heard
        self._sound[..., length : self._heard, :] = self._silence[..., length : self._heard, :]
        self._heard = length

        first, *_, logits = self._logits(self._prompt, 0)
        weights = np.exp(first - first.max())
        if weights[self._no_speech] > _NO_SPEECH * weights.sum():
            return Transcript("", "en", 0.0)
        start, english, *task = self._prompt
        language = self.languages[spoken] if spoken else self._language(weights, english)
        if language != english:
            logits = self._logits([start, language, *task], 0)[-1]
        tokens: list[int] = []
        surprise = 0.0
        while len(tokens) < _TOKENS_PER_SECOND * (len(samples) / INPUT_RATE + 1):
            logits[self._suppressed] = -np.inf
            if (token := int(logits[: self._end + 1].argmax())) == self._end:
                break
            surprise += float(np.log(np.exp(logits[: self._end + 1] - logits[token]).sum()))
            (logits,) = self._logits([token], len(self._prompt) + len(tokens))
            tokens.append(token)
        spelled = "".join(self._spellings[token] for token in tokens)
        text = bytes(_BYTES[character] for character in spelled).decode(errors="replace").strip()
        return Transcript(text, self._languages[language], math.exp(-surprise / max(len(tokens), 1)))

    def _language(self, weights: Floats, english: int) -> int:
        """The language's token, from the odds of each token after the prompt's first."""
        total = weights[list(self._languages)].sum()
        likeliest = max(self._languages, key=lambda token: weights[token])
        if weights[english] < _LEAST_ENGLISH * total and weights[likeliest] > _LEAST_FOREIGN * total:
            return int(likeliest)
        return english

    def _listen(self, mel: Floats) -> Tensor:
        """[block, 2, heads, positions, size]"""
        encoded = self.encoder.transform(self.encoder.convolve(torch.from_numpy(mel).to(self._tokens.device)))
        return torch.stack([block.keys_and_values(encoded) for block in self._blocks])

    def _logits(self, tokens: list[int], start: int) -> Floats:
        end = start + len(tokens)
        x = self._tokens[tokens] + self._positions[start:end]
        mask = torch.ones(len(tokens), end, dtype=torch.bool, device=x.device).tril(start)
        for block, cache, heard in zip(self._blocks, self._cache, self._sound, strict=True):
            x = block(x, cache[:, :, :end], heard, mask)
        return finite(self._head(self._norm(x)).cpu().numpy(), "Whisper's logits")
