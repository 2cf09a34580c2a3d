"""The DiT's blocks in torch, as a device runs them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear, mish

from omni_pipeline.backends.builtin.layers import Attention, CausalPlan, Norm, Weights
from omni_pipeline.backends.builtin.seat_caches import GroupPlan, SeatCaches, attend_cached


class DitState(NamedTuple):
    """Every seat's memory. The caches have a layer for each step and block."""

    speakers: Tensor  # [seat, 80]
    caches: SeatCaches
    history: Tensor  # [step, block, convolution, seat and branch and time, width]
    bindings: Sequence[Any]  # onnxruntime's handles on those two, one for each step


class DitPlan(NamedTuple):
    """A batch has each frame twice among its rows, which are in the order seat, branch, time."""

    seats: Any  # each frame's seat
    frames: Any  # each row's frame
    rows: Any  # [branch, frame]: the reverse
    convolution: CausalPlan
    caches: tuple[GroupPlan, ...]


def modulation(weights: Weights, times: Tensor) -> Tensor:
    """[attention, convolution or MLP; shift, gain or gate; step; width]. It depends on the ODE step alone."""
    width = times.shape[1]
    tables: Tensor = linear(times, *weights.pair("adaLN_modulation.1", 9 * width, width)).unflatten(1, (3, 3, width))
    tables[:, :, 1] += 1
    return tables.permute(1, 2, 0, 3)[[0, 2, 1]].contiguous()  # the file has the MLP's second


class _DitBlock:
    """Attention, convolution and MLP on [row, width], so that all seats and both branches share each product."""

    def __init__(self, weights: Weights, times: Tensor, size: int) -> None:
        width = times.shape[1]
        self._heads = width // size
        steps = modulation(weights, times).unbind(2)
        self._norms = [[Norm(gain, shift, 1e-6) for shift, gain, _ in parts] for parts in steps]
        self._gates = [parts[:, 2].unbind() for parts in steps]
        self._qkv = weights.joined(*(weights.pair(f"attn.to_{name}", width, width) for name in "qkv"))
        self._query_norm = weights.norm("attn.q_norm", size, 1e-5, weights.target.dtype)
        self._key_norm = weights.norm("attn.k_norm", size, 1e-5, weights.target.dtype)
        self._out = weights.linear("attn.proj", width, width)
        self._conv1 = weights.conv("conv.block.1", width, width, 3)
        self._conv_norm = weights.norm("conv.block.3", width, 1e-5)
        self._conv2 = weights.conv("conv.block.6", width, width, 3)
        self._widen = weights.linear("mlp.fc1", -1, width, gelu="tanh")
        self._narrow = weights.linear("mlp.fc2", width, -1)

    def __call__(self, h: Tensor, step: int, attention: Attention, history: Tensor, plan: CausalPlan) -> None:
        """Update `h` in place."""
        attention_norm, conv_norm, mlp_norm = self._norms[step]
        attention_gate, conv_gate, mlp_gate = self._gates[step]
        query, key, value = self._qkv(attention_norm(h)).unflatten(1, (3, self._heads, -1)).unbind(1)
        mixed = attention(self._query_norm(query), torch.stack([self._key_norm(key), value], dim=1))
        h.addcmul_(attention_gate, self._out(mixed))

        x = mish(self._conv_norm(self._conv1.causal(conv_norm(h), history[0], plan)))
        h.addcmul_(conv_gate, self._conv2.causal(x, history[1], plan))
        h.addcmul_(mlp_gate, self._narrow(self._widen(mlp_norm(h))))


class TorchBlocks:
    def __init__(self, blocks: Sequence[Weights], times: Tensor, size: int) -> None:
        self._blocks = [_DitBlock(weights, times, size) for weights in blocks]

    def begin(self, state: DitState, plan: DitPlan) -> Callable[[Tensor, int], Tensor]:
        """Begin a batch. The result takes its rows through all the blocks, for one ODE step."""
        groups = state.caches.groups(plan.caches)

        def run(h: Tensor, step: int) -> Tensor:
            for index, (block, history) in enumerate(zip(self._blocks, state.history[step], strict=True)):
                attention = partial(attend_cached, groups, step * len(self._blocks) + index)
                block(h, step, attention, history, plan.convolution)
            return h

        return run
