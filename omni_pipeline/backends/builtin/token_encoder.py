"""The first half of the flow: speech codes to the DiT's condition, at the mel's frame rate."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import leaky_relu, pad, silu

from omni_pipeline.backends.builtin.layers import Norm, Target, Weights, attend, attention_mask, split_heads
from omni_pipeline.backends.builtin.slots import RECENT_FRAMES, Indexes, Slots
from omni_pipeline.minicpm.bundle import END_CODE, MEL_BINS, Bundle
from omni_pipeline.minicpm.token2wav import LOOK_AHEAD


class _Layer:
    """Attention with relative positions over a cache of the prompt and the most recent rows."""

    def __init__(self, weights: Weights, heads: int, size: int) -> None:
        self._heads, self._dtype, width = heads, weights.target.dtype, heads * size
        attention = weights.under("self_attn")
        self._qkv = attention.joined(*(attention.pair(f"linear_{name}", width, width) for name in "qkv"))
        self._out = attention.linear("linear_out", width, width)
        self._biases = torch.stack([attention.tensor(f"pos_bias_{name}", heads, size) for name in "uv"])[:, :, None]
        self._position = attention.product(attention.tensor("linear_pos.weight", width, width) / math.sqrt(size))
        self._widen = weights.linear("feed_forward.w_1", -1, width)
        self._narrow = weights.linear("feed_forward.w_2", width, -1)
        self._attention_norm, self._mlp_norm = (weights.norm(name, width, 1e-12) for name in ("norm_mha", "norm_ff"))

    def project(self, waves: Tensor) -> None:
        self._table = split_heads(self._position(waves), self._heads).transpose(1, 2).contiguous()

    def __call__(self, x: Tensor, cache: Tensor, new: Tensor, distances: Tensor, mask: Tensor) -> Tensor:
        """`cache` is [2, heads, slots, size]; `distances` is [heads, rows, slots], as columns of the table."""
        qkv = split_heads(self._qkv(self._attention_norm(x)), 3 * self._heads).unflatten(0, (3, -1))
        cache.index_copy_(2, new, qkv[1:])
        for_keys, for_distances = (qkv[0] + self._biases).to(self._dtype)
        bias = (for_distances @ self._table).gather(2, distances) + mask
        x = x + self._out(attend(for_keys, cache[0], cache[1], bias[None]))
        return x + self._narrow(silu(self._widen(self._mlp_norm(x))))


class _Stack:
    def __init__(self, weights: Weights, prefix: str, layers: int, heads: int, size: int, rate: int) -> None:
        """`rate` is the rows for each code."""
        self._target, self._rate, self._width = weights.target, rate, heads * size
        self._embed = weights.linear(f"{prefix}embed.out.0", self._width, self._width)
        gain, bias = weights.pair(f"{prefix}embed.out.1", self._width)
        self._norm = Norm(gain * math.sqrt(self._width), bias * math.sqrt(self._width), 1e-5)
        self.layers = [_Layer(weights.under(f"{prefix}encoders.{n}"), heads, size) for n in range(layers)]

    def use(self, prompt: Tensor, most_codes: int) -> None:
        """`prompt` is [layer, 2, heads, rows, size]."""
        self._prompt_rows, self._most_new = prompt.shape[3], self._rate * most_codes
        self._slots = Slots(self._prompt_rows, self._rate * RECENT_FRAMES // 2, self._most_new, newest_first=False)
        self.cache = (
            pad(prompt, (0, 0, 0, self._slots.capacity - self._prompt_rows)).to(self._target.dtype).contiguous()
        )
        distances = torch.arange(-self._most_new, self._slots.capacity)
        angles = distances[:, None] * 10000.0 ** (-torch.arange(0, self._width, 2) / self._width)
        waves = torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1).to(self._target.device)
        for layer in self.layers:
            layer.project(waves)

    def reset(self) -> None:
        self._slots.reset()
        self.cache[..., self._prompt_rows :, :] = 0  # a mask does not hide NaN

    def plan(self, codes: int) -> tuple[Indexes, Indexes]:
        return self._slots.admit(self._rate * codes, self._most_new if self._target.fixed else None)

    def embed(self, x: Tensor) -> Tensor:
        return self._norm(self._embed(x))

    def __call__(self, x: Tensor, new: Tensor, places: Tensor) -> Tensor:
        distances = (places[new, None] - places + self._most_new).clamp(0, self._most_new + self._slots.capacity - 1)
        distances = distances.expand(self.cache.shape[2], -1, -1)
        mask = attention_mask(places >= 0, len(x), self._target.dtype)
        for layer, cache in zip(self.layers, self.cache[..., : len(places), :], strict=True):
            x = layer(x, cache, new, distances, mask)
        return x


class TokenEncoder:
    def __init__(self, bundle: Bundle, target: Target) -> None:
        file = bundle["encoder"]
        weights, extra = Weights(file, target), Weights(bundle["flow_extra"], target)
        self._heads, self._size = shape = file.expect("encoders.0.self_attn.pos_bias_u", -1, -1)
        width = math.prod(shape)
        self._tokens = _Stack(weights, "", file.count("encoders."), self._heads, self._size, rate=1)
        self._frames = _Stack(weights, "up_", file.count("up_encoders."), self._heads, self._size, rate=2)
        self._codes = extra.tensor("input_embedding.weight", END_CODE, width)
        self._look_ahead = weights.conv("pre_lookahead_layer.conv1", width, width, LOOK_AHEAD + 1)
        self._look_back = weights.conv("pre_lookahead_layer.conv2", width, width, 3)
        self._upsample = weights.conv("up_layer.conv", width, width, 5)
        self._norm = weights.norm("after_norm", width, 1e-5)
        self._project = extra.linear("encoder_proj", MEL_BINS, width)

    def use(self, prompt: Weights, most_codes: int) -> int:
        """Start from a prompt cache, and return its frames."""
        slow, fast = len(self._tokens.layers), len(self._frames.layers)
        caches = prompt.tensor("conformer_att_cache", slow + fast, self._heads, -1, 2 * self._size)
        frames = caches.shape[2]
        caches = caches.unflatten(-1, (2, self._size)).permute(0, 3, 1, 2, 4)
        # The file holds the token-rate layers' entries twice in a row.
        self._tokens.use(caches[:slow, :, :, : frames // 2], most_codes)
        self._frames.use(caches[slow:], most_codes)
        self._prompt_history = prompt.tensor("conformer_cnn_cache", 6, self._heads * self._size)
        self._history = self._prompt_history.clone()
        return frames

    def state(self, frames: int) -> dict[str, Tensor]:
        """After one window from an empty prompt: that window as a prompt, in the file's layout."""
        slow = self._tokens.cache[..., : frames // 2, :].repeat(1, 1, 1, 2, 1)
        caches = torch.cat([slow, self._frames.cache[..., :frames, :]])
        return {"conformer_cnn_cache": self._history, "conformer_att_cache": caches.permute(0, 2, 3, 1, 4).flatten(3)}

    def reset(self) -> None:
        self._history.copy_(self._prompt_history)
        self._tokens.reset()
        self._frames.reset()

    def plan(self, codes: int) -> tuple[Indexes, ...]:
        """The host's share of a window that sounds this many codes: the last arguments of the call."""
        return np.arange(2) + codes, np.arange(4) + 2 * codes, *self._tokens.plan(codes), *self._frames.plan(codes)

    def __call__(self, codes: Tensor, code_tail: Tensor, frame_tail: Tensor, *plans: Tensor) -> Tensor:
        """[n + 3] -> [2 n, 80]. A code of -1 is a row of zeros."""
        x = self._tokens.embed(self._codes[codes.clamp(min=0)]) * (codes >= 0)[:, None]
        ahead = leaky_relu(self._look_ahead(x), 0.01).float()
        x = self._tokens(x[:-LOOK_AHEAD] + self._look_back.causal(ahead, self._history[:2], code_tail), *plans[:2])
        x = self._upsample.causal(x[:, None].expand(-1, 2, -1).flatten(0, 1), self._history[2:], frame_tail)
        return self._project(self._norm(self._frames(self._frames.embed(x), *plans[2:])))
