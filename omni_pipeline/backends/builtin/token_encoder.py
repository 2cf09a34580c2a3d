"""The first half of the flow: speech codes to the DiT's condition, at the mel's frame rate."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.nn.functional import leaky_relu, silu

from omni_pipeline.backends.builtin.layers import (
    CausalPlan,
    Norm,
    Target,
    Weights,
    attend,
    hiding_bias,
    split_heads,
    wave_angles,
)
from omni_pipeline.backends.builtin.seat_caches import Group, GroupPlan, SeatCaches, one_batch
from omni_pipeline.minicpm.bundle import END_CODE, MEL_BINS, Bundle
from omni_pipeline.minicpm.token2wav import LOOK_AHEAD


class StackState(NamedTuple):
    caches: SeatCaches
    tables: Sequence[Tensor]  # each seat's [layer, head, size, distance]: the code of each distance in its cache


class EncoderState(NamedTuple):
    """Every seat's memory."""

    code_history: Tensor  # [seat and time, width]: the last two rows that the look-back has read
    frame_history: Tensor  # and the upsampling's last four
    codes: StackState
    frames: StackState


class EncoderPlan(NamedTuple):
    ahead: Any  # [code that sounds, 4]: its row, and those of the three after it
    look_back: CausalPlan
    upsample: CausalPlan
    codes: tuple[GroupPlan, ...]
    frames: tuple[GroupPlan, ...]


class _Distances(NamedTuple):
    """How far a group's rows are from its slots."""

    group: Group
    tables: Tensor
    columns: Tensor  # [seat, head, row, slot], in the tables
    hidden: Tensor  # to add to the scores, which hides the slots that are not in use


class _ConformerLayer:
    """Attention with relative positions over a cache of the prompt and the most recent rows."""

    def __init__(self, weights: Weights, heads: int, size: int) -> None:
        width = heads * size
        attention = weights.under("self_attn")
        self._heads = heads
        self._dtype = weights.target.dtype
        self._attention_norm = weights.norm("norm_mha", width, 1e-12)
        self._qkv = attention.joined(*(attention.pair(f"linear_{name}", width, width) for name in "qkv"))
        self._biases = torch.stack([attention.tensor(f"pos_bias_{name}", heads, size) for name in "uv"])[:, None]
        self._position = attention.product(attention.tensor("linear_pos.weight", width, width) / math.sqrt(size))
        self._out = attention.linear("linear_out", width, width)
        self._mlp_norm = weights.norm("norm_ff", width, 1e-12)
        self._widen = weights.linear("feed_forward.w_1", -1, width)
        self._narrow = weights.linear("feed_forward.w_2", width, -1)

    def table(self, waves: Tensor) -> Tensor:
        return split_heads(self._position(waves), self._heads).transpose(1, 2).contiguous()

    def __call__(self, x: Tensor, layer: int, distances: Sequence[_Distances]) -> Tensor:
        qkv = self._qkv(self._attention_norm(x)).unflatten(1, (3, self._heads, -1))
        for_keys, for_distances = (qkv[:, 0] + self._biases).to(self._dtype)
        parts = []
        for group, tables, columns, hidden in distances:
            keys, values = group.join(layer, qkv[:, 1:])
            bias = (group.heads(for_distances) @ tables[layer]).gather(3, columns) + hidden
            parts.append(attend(group.heads(for_keys), keys, values, bias))
        x = x + self._out(one_batch(parts))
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

    def state(self, caches: SeatCaches, most_new: int) -> StackState:
        """For caches that take up to `most_new` rows at once."""
        return StackState(caches, [self._tables_for((-most_new, view.shape[-2])) for view in caches.views])

    def _tables_for(self, reach: tuple[int, int]) -> Tensor:
        tables = self._tables.get(reach)
        if tables is None:
            angles = wave_angles(torch.arange(*reach), self._width // 2)
            waves = torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1).to(self._target.device)
            tables = self._tables[reach] = torch.stack([layer.table(waves) for layer in self.layers])
        return tables

    def embed(self, x: Tensor) -> Tensor:
        return self._norm(self._embed(x))

    def __call__(self, x: Tensor, state: StackState, plans: Sequence[GroupPlan]) -> Tensor:
        distances = [self._distances(group, state) for group in state.caches.groups(plans)]
        for index, layer in enumerate(self.layers):
            x = layer(x, index, distances)
        return x

    def _distances(self, group: Group, state: StackState) -> _Distances:
        seats, new, places = group.plan
        seat = seats if isinstance(seats, int) else 0  # seats that attend together have caches of one length
        tables = state.tables[seat]
        _, heads, _, width = tables.shape
        zero_column = width - state.caches.views[seat].shape[-2]
        columns = (places.gather(1, new)[:, :, None] - places[:, None] + zero_column).clamp(0, width - 1)
        hidden = hiding_bias(group.mask, self._target.dtype)
        return _Distances(group, tables, columns[:, None].expand(-1, heads, -1, -1), hidden)


class TokenEncoder:
    """The encoder's weights alone: a call brings the seats' state."""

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
        """Each window's [n + 3] -> its [2 n, 80], one window after another. A code of -1 is a row of zeros."""
        x = self.code_stack.embed(self._embeddings[codes.clamp(min=0)]) * (codes >= 0)[:, None]
        ahead = leaky_relu(self._look_ahead.at(x, plan.ahead), 0.01).float()
        x = x[plan.ahead[:, 0]] + self._look_back.causal(ahead, state.code_history, plan.look_back)
        x = self.code_stack(x, state.codes, plan.codes)
        doubled = x[:, None].expand(-1, 2, -1).flatten(0, 1)
        x = self._upsample.causal(doubled, state.frame_history, plan.upsample)
        x = self.frame_stack(self.frame_stack.embed(x), state.frames, plan.frames)
        return self._project(self._norm(x))
