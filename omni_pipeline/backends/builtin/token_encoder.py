"""The first half of the flow: speech codes to the DiT's condition, at the mel's frame rate."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn.functional import leaky_relu, linear, pad, silu

from omni_pipeline.backends.builtin.layers import Conv, Norm, Weights, attend, joined, split_heads
from omni_pipeline.minicpm.bundle import END_CODE, MEL_BINS, Bundle
from omni_pipeline.minicpm.token2wav import LOOK_AHEAD, WINDOW_CODES

RECENT_FRAMES = 100  # what a cache keeps beside the prompt's length


class _Layer:
    """Attention with relative positions over a cache of the prompt and the most recent rows."""

    def __init__(self, weights: Weights, prompt: Tensor, rate: int) -> None:
        """`prompt` is [2, heads, rows, size]; `rate` is the rows for each code."""
        _, self._heads, self._prompt_rows, size = prompt.shape
        heads, width = self._heads, self._heads * size
        self._most_new, self._recent = rate * WINDOW_CODES, rate * RECENT_FRAMES // 2
        capacity = self._prompt_rows + self._recent + self._most_new
        self._cache = pad(prompt, (0, 0, 0, capacity - self._prompt_rows))
        self.reset()

        attention = weights.under("self_attn")
        self._qkv = joined(*(attention.pair(f"linear_{name}", width, width) for name in "qkv"))
        self._out = attention.linear("linear_out", width, width)
        self._bias_u, self._bias_v = (attention.tensor(f"pos_bias_{name}", heads, size)[:, None] for name in "uv")
        distances = torch.arange(capacity - 1, -self._most_new, -1)
        angles = distances[:, None] * 10000.0 ** (-torch.arange(0, width, 2) / width)
        waves = torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1).to(weights.device)
        table = split_heads(linear(waves, attention.tensor("linear_pos.weight", width, width)), heads)
        self._table = (table / math.sqrt(size)).contiguous()  # [heads, distance (falling), size]

        self._widen = weights.linear("feed_forward.w_1", -1, width)
        self._narrow = weights.linear("feed_forward.w_2", width, -1)
        self._attention_norm, self._mlp_norm = (weights.norm(name, width, 1e-12) for name in ("norm_mha", "norm_ff"))

    def reset(self) -> None:
        self._cached = self._prompt_rows

    def __call__(self, x: Tensor) -> Tensor:
        rows, length = len(x), self._cached + len(x)
        qkv = split_heads(self._qkv(self._attention_norm(x)), 3 * self._heads).unflatten(0, (3, -1))
        self._cache[:, :, self._cached : length] = qkv[1:]
        key, value = self._cache[:, :, :length]

        # Only the distances from length - 1 down to 1 - rows occur. Each query reads them from its own offset.
        capacity = self._cache.shape[2]
        table = self._table[:, capacity - length : capacity + rows - 1]
        scores = ((qkv[0] + self._bias_v) @ table.transpose(1, 2)).contiguous()
        by_key = scores.as_strided((self._heads, rows, length), (scores.stride(0), table.shape[1] - 1, 1), rows - 1)
        x = x + self._out(attend(qkv[0] + self._bias_u, key, value, by_key[None].contiguous()))

        self._cached = min(length, self._prompt_rows + self._recent)
        if length > self._cached:
            self._cache[:, :, self._prompt_rows : self._cached] = self._cache[
                :, :, length - self._recent : length
            ].clone()
        return x + self._narrow(silu(self._widen(self._mlp_norm(x))))


class _Stack:
    def __init__(self, weights: Weights, prefix: str, prompts: Tensor, rate: int) -> None:
        width = prompts.shape[2] * prompts.shape[4]
        self._embed = weights.linear(f"{prefix}embed.out.0", width, width)
        gain, bias = weights.pair(f"{prefix}embed.out.1", width)
        self._norm = Norm(gain * math.sqrt(width), bias * math.sqrt(width), 1e-5)
        self.layers = [_Layer(weights.under(f"{prefix}encoders.{n}"), prompt, rate) for n, prompt in enumerate(prompts)]

    def embed(self, x: Tensor) -> Tensor:
        return self._norm(self._embed(x))

    def __call__(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = layer(x)
        return x


class TokenEncoder:
    def __init__(self, bundle: Bundle, device: torch.device) -> None:
        file = bundle["encoder"]
        weights, extra = Weights(file, device), Weights(bundle["flow_extra"], device)
        prompt = Weights(bundle["prompt_cache"], device, "prompt_cache.")
        heads, size = file.expect("encoders.0.self_attn.pos_bias_u", -1, -1)
        width, slow, fast = heads * size, file.count("encoders."), file.count("up_encoders.")

        caches = prompt.tensor("conformer_att_cache", slow + fast, heads, -1, 2 * size)
        self.prompt_frames = caches.shape[2]
        caches = caches.unflatten(-1, (2, size)).permute(0, 3, 1, 2, 4)
        # The file holds the token-rate layers' entries twice in a row.
        self._tokens = _Stack(weights, "", caches[:slow, :, :, : self.prompt_frames // 2], rate=1)
        self._frames = _Stack(weights, "up_", caches[slow:], rate=2)

        self._codes = extra.tensor("input_embedding.weight", END_CODE, width)
        self._look_ahead = Conv(*weights.pair("pre_lookahead_layer.conv1", width, width, LOOK_AHEAD + 1))
        self._look_back = Conv(*weights.pair("pre_lookahead_layer.conv2", width, width, 3))
        self._upsample = Conv(*weights.pair("up_layer.conv", width, width, 5))
        self._norm = weights.norm("after_norm", width, 1e-5)
        self._project = extra.linear("encoder_proj", MEL_BINS, width)
        self._prompt_history = prompt.tensor("conformer_cnn_cache", 6, width)
        self._history = self._prompt_history.clone()

    def reset(self) -> None:
        self._history.copy_(self._prompt_history)
        for layer in (*self._tokens.layers, *self._frames.layers):
            layer.reset()

    def __call__(self, codes: Tensor, final: bool) -> Tensor:
        """[n] -> [frames, 80]"""
        x = self._tokens.embed(self._codes[codes])
        if final:
            x = pad(x, (0, 0, 0, LOOK_AHEAD))
        x = x[:-LOOK_AHEAD] + self._look_back.causal(leaky_relu(self._look_ahead(x), 0.01), self._history[:2])
        x = self._upsample.causal(self._tokens(x).repeat_interleave(2, dim=0), self._history[2:])
        return self._project(self._norm(self._frames(self._frames.embed(x))))
