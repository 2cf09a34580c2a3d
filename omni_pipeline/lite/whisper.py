"""Speech to text: the APM's Whisper encoder on trained weights, and Whisper's decoder."""

from __future__ import annotations

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor

from omni_pipeline.backends.builtin.layers import Target, Weights, attend, split_heads
from omni_pipeline.backends.builtin.whisper import WhisperEncoder
from omni_pipeline.events import INPUT_RATE, Floats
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
_TOKENS_PER_SECOND = 8  # twice the fastest speech: it only bounds a decoder that repeats itself
_BYTES = {character: byte for byte, character in SPELLING.items()}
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


class _Checkpoint:
    def __init__(self, models: Models) -> None:
        self._file = safe_open(models["whisper"], "numpy")

    def floats(self, name: str, *shape: int) -> Floats:
        for ours, theirs in _NAMES.items():
            name = name.replace(ours, theirs)
        return np.asarray(self._file.get_tensor(f"model.{name}"), np.float32)


class _DecoderBlock:
    def __init__(self, weights: Weights, width: int, heads: int) -> None:
        def projections(name: str) -> list[tuple[Tensor, Tensor]]:
            key = weights.tensor(f"{name}.k_proj.weight")
            return [weights.pair(f"{name}.q_proj"), (key, key.new_zeros(width)), weights.pair(f"{name}.v_proj")]

        self._heads = heads
        self._qkv = weights.joined(*projections("self_attn"))
        query, *key_and_value = projections("encoder_attn")
        self._query, self._kv = weights.product(*query), weights.joined(*key_and_value)
        self._outs = [weights.linear(f"{name}.out_proj", width, width) for name in ("self_attn", "encoder_attn")]
        self._widen, self._narrow = weights.linear("fc1", -1, width, "erf"), weights.linear("fc2", width, -1)
        self._norms = [
            weights.norm(f"{name}_layer_norm", width, _EPS) for name in ("self_attn", "encoder_attn", "final")
        ]

    def keys_and_values(self, sound: Tensor) -> Tensor:
        return split_heads(self._kv(sound), 2 * self._heads).reshape(2, self._heads, len(sound), -1)

    def __call__(self, x: Tensor, cache: Tensor, sound: Tensor, mask: Tensor) -> Tensor:
        """`cache` and `sound` are [2, heads, positions, size]; the cache ends in the places of `x`."""
        query, key, value = split_heads(self._qkv(self._norms[0](x)), 3 * self._heads).chunk(3)
        cache[0, :, -len(x) :], cache[1, :, -len(x) :] = key, value
        x = x + self._outs[0](attend(query, cache[0], cache[1], mask))
        x = x + self._outs[1](attend(split_heads(self._query(self._norms[1](x)), self._heads), sound[0], sound[1]))
        return x + self._narrow(self._widen(self._norms[2](x)))


class Transcriber:
    """Encodes only the utterance, not 30 s. The decoder repeats itself unless silence follows, so that is cached."""

    def __init__(self, models: Models, device: torch.device) -> None:
        config, tokenizer = read_json(models["whisper_config"]), read_json(models["whisper_tokens"])
        width, heads = config["d_model"], config["decoder_attention_heads"]
        with reading(models["whisper"]):
            weights = Weights(_Checkpoint(models), Target(device))
            shape = config["encoder_layers"], config["encoder_attention_heads"]
            self.encoder = WhisperEncoder(weights.under("encoder"), *shape)
            weights = weights.under("decoder")
            self._tokens, self._positions = (weights.tensor(f"embed_{name}.weight") for name in ("tokens", "positions"))
            self._blocks = [
                _DecoderBlock(weights.under(f"layers.{n}"), width, heads) for n in range(config["decoder_layers"])
            ]
            self._norm, self._head = weights.norm("layer_norm", width, _EPS), weights.product(self._tokens)
        self._cache = self._tokens.new_zeros(len(self._blocks), 2, heads, len(self._positions), width // heads)

        special = {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
        self._spellings = {index: spelling for spelling, index in tokenizer["model"]["vocab"].items()}
        self._prompt = [special[name] for name in _PROMPT]
        self._end, self._no_speech = special["<|endoftext|>"], special["<|nocaptions|>"]
        self._suppressed = [token for token in config["suppress_tokens"] if token < self._end]
        self._filters = whisper_filters()

    def warm_up(self) -> None:
        self._silence = self._listen(np.full((MEL_BINS, CLIP_SAMPLES // HOP), _SILENCE, np.float32))
        self._sound, self._heard = self._silence.clone(), 0

    def __call__(self, samples: Floats) -> str:
        samples = np.pad(samples * (_PEAK / max(float(np.abs(samples).max()), 1e-6)), (0, _PADDING))
        heard = self._listen(clip_mel(self._filters, samples))
        sound, length = self._sound, heard.shape[3]
        sound[..., length : self._heard, :] = self._silence[..., length : self._heard, :]
        sound[..., :length, :], self._heard = heard, length

        first, *_, logits = self._logits(self._prompt, 0, sound)
        weights = np.exp(first - first.max())
        if weights[self._no_speech] > _NO_SPEECH * weights.sum():
            return ""
        tokens: list[int] = []
        while len(tokens) < _TOKENS_PER_SECOND * (len(samples) / INPUT_RATE + 1):
            logits[self._suppressed] = -np.inf
            if (token := int(logits[: self._end + 1].argmax())) == self._end:
                break
            (logits,) = self._logits([token], len(self._prompt) + len(tokens), sound)
            tokens.append(token)
        spelled = "".join(self._spellings[token] for token in tokens)
        return bytes(_BYTES[character] for character in spelled).decode(errors="replace").strip()

    def _listen(self, mel: Floats) -> Tensor:
        """[block, 2, heads, positions, size]"""
        encoded = self.encoder.transform(self.encoder.convolve(torch.from_numpy(mel).to(self._tokens.device)))
        return torch.stack([block.keys_and_values(encoded) for block in self._blocks])

    def _logits(self, tokens: list[int], start: int, sound: Tensor) -> Floats:
        end = start + len(tokens)
        x = self._tokens[tokens] + self._positions[start:end]
        mask = torch.ones(len(tokens), end, dtype=torch.bool, device=x.device).tril(start)
        for block, cache, heard in zip(self._blocks, self._cache, sound, strict=True):
            x = block(x, cache[:, :, :end], heard, mask)
        return finite(self._head(self._norm(x)).cpu().numpy(), "Whisper's logits")
