"""The first half of the flow: speech codes to the DiT's condition, at the mel's frame rate."""

from __future__ import annotations

import math
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.nn.functional import leaky_relu, silu

from omni_pipeline.backends.builtin.layers import (
    Norm,
    Target,
    Weights,
    attend,
    attention_mask,
    split_heads,
    wave_angles,
)
from omni_pipeline.backends.builtin.slots import CachePlan
from omni_pipeline.minicpm.bundle import END_CODE, MEL_BINS, Bundle
from omni_pipeline.minicpm.token2wav import LOOK_AHEAD


class StackState(NamedTuple):
    cache: Tensor  # [layer, key or value, head, slot, size]
    tables: Tensor  # [layer, head, size, distance]: the code of each distance that this cache can give


class EncoderState(NamedTuple):
    history: Tensor  # the last two rows that the look-back has read, and then the upsampling's last four
    codes: StackState
    frames: StackState


class EncoderPlan(NamedTuple):
    code_tail: Any  # the rows that become the look-back's history
    frame_tail: Any  # and the upsampling's
    codes: CachePlan
    frames: CachePlan


class _ConformerLayer:
    """Attention with relative positions over a cache of the prompt and the most recent rows."""

    def __init__(self, weights: Weights, heads: int, size: int) -> None:
        width = heads * size
        attention = weights.under("self_attn")
        self._heads = heads
        self._dtype = weights.target.dtype
        self._attention_norm = weights.norm("norm_mha", width, 1e-12)
        self._qkv = attention.joined(*(attention.pair(f"linear_{name}", width, width) for name in "qkv"))
        self._biases = torch.stack([attention.tensor(f"pos_bias_{name}", heads, size) for name in "uv"])[:, :, None]
        self._position = attention.product(attention.tensor("linear_pos.weight", width, width) / math.sqrt(size))
        self._out = attention.linear("linear_out", width, width)
        self._mlp_norm = weights.norm("norm_ff", width, 1e-12)
        self._widen = weights.linear("feed_forward.w_1", -1, width)
        self._narrow = weights.linear("feed_forward.w_2", width, -1)

    def table(self, waves: Tensor) -> Tensor:
        return split_heads(self._position(waves), self._heads).transpose(1, 2).contiguous()

    def __call__(self, x: Tensor, cache: Tensor, table: Tensor, new: Tensor, distances: Tensor, mask: Tensor) -> Tensor:
        """`distances` is [head, row, slot], as columns of the table."""
        qkv = split_heads(self._qkv(self._attention_norm(x)), 3 * self._heads).unflatten(0, (3, -1))
        cache.index_copy_(2, new, qkv[1:])
        for_keys, for_distances = (qkv[0] + self._biases).to(self._dtype)
        bias = (for_distances @ table).gather(2, distances) + mask
        x = x + self._out(attend(for_keys, cache[0], cache[1], bias[None]))
        return x + self._narrow(silu(self._widen(self._mlp_norm(x))))


class ConformerStack:
    def __init__(self, weights: Weights, prefix: str, layers: int, heads: int, size: int) -> None:
        self._target = weights.target
        self._width = width = heads * size
        self._embed = weights.linear(f"{prefix}embed.out.0", width, width)
        gain, bias = weights.pair(f"{prefix}embed.out.1", width)
        self._norm = Norm(gain * math.sqrt(width), bias * math.sqrt(width), 1e-5)
        self.layers = [_ConformerLayer(weights.under(f"{prefix}encoders.{n}"), heads, size) for n in range(layers)]
        self._tables = WeakValueDictionary[tuple[int, int], Tensor]()  # caches of one length share theirs

    def state(self, cache: Tensor, most_new: int) -> StackState:
        """For a cache that takes up to `most_new` rows at once."""
        reach = -most_new, cache.shape[-2]
        tables = self._tables.get(reach)
        if tables is None:
            angles = wave_angles(torch.arange(*reach), self._width // 2)
            waves = torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1).to(self._target.device)
            tables = self._tables[reach] = torch.stack([layer.table(waves) for layer in self.layers])
        return StackState(cache, tables)

    def embed(self, x: Tensor) -> Tensor:
        return self._norm(self._embed(x))

    def __call__(self, x: Tensor, state: StackState, plan: CachePlan) -> Tensor:
        _, heads, _, columns = state.tables.shape
        zero_column = columns - state.cache.shape[-2]
        distances = (plan.places[plan.new, None] - plan.places + zero_column).clamp(0, columns - 1)
        distances = distances.expand(heads, -1, -1)
        mask = attention_mask(plan.places >= 0, len(x), self._target.dtype)
        caches = state.cache[..., : len(plan.places), :]
        for layer, cache, table in zip(self.layers, caches, state.tables, strict=True):
            x = layer(x, cache, table, plan.new, distances, mask)
        return x


class TokenEncoder:
    """The encoder's weights alone: a call brings its seat's state."""

    def __init__(self, bundle: Bundle, target: Target) -> None:
        file = bundle["encoder"]
        weights = Weights(file, target)
        extra = Weights(bundle["flow_extra"], target)
        heads, size = file.expect("encoders.0.self_attn.pos_bias_u", -1, -1)
        width = heads * size
        self._embeddings = extra.tensor("input_embedding.weight", END_CODE, width)
        self._look_ahead = weights.conv("pre_lookahead_layer.conv1", width, width, LOOK_AHEAD + 1)
        self._look_back = weights.conv("pre_lookahead_layer.conv2", width, width, 3)
        self.code_stack = ConformerStack(weights, "", file.count("encoders."), heads, size)
        self._upsample = weights.conv("up_layer.conv", width, width, 5)
        self.frame_stack = ConformerStack(weights, "up_", file.count("up_encoders."), heads, size)
        self._norm = weights.norm("after_norm", width, 1e-5)
        self._project = extra.linear("encoder_proj", MEL_BINS, width)

    def __call__(self, codes: Tensor, state: EncoderState, plan: EncoderPlan) -> Tensor:
        """[n + 3] -> [2 n, 80]. A code of -1 is a row of zeros."""
        x = self.code_stack.embed(self._embeddings[codes.clamp(min=0)]) * (codes >= 0)[:, None]
        ahead = leaky_relu(self._look_ahead(x), 0.01).float()
        x = x[:-LOOK_AHEAD] + self._look_back.causal(ahead, state.history[:2], plan.code_tail)
        x = self.code_stack(x, state.codes, plan.codes)
        doubled = x[:, None].expand(-1, 2, -1).flatten(0, 1)
        x = self._upsample.causal(doubled, state.history[2:], plan.frame_tail)
        x = self.frame_stack(self.frame_stack.embed(x), state.frames, plan.frames)
        return self._project(self._norm(x))
