"""The DiT's blocks in torch, as a device runs them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn.functional import linear, mish

from omni_pipeline.backends.builtin.layers import Norm, Weights, attend, attention_mask, split_heads
from omni_pipeline.backends.builtin.slots import CachePlan


class DitState(NamedTuple):
    speaker: Tensor
    cache: Tensor  # [step, block, key or value, branch, head, slot, size]
    history: Tensor  # [step, block, convolution, branch, time, width]
    bindings: Sequence[Any]  # onnxruntime's handles on those two, one for each step


class DitPlan(NamedTuple):
    tail: Any  # the rows that become each convolution's history
    cache: CachePlan


def modulation(weights: Weights, times: Tensor) -> Tensor:
    """[attention, convolution or MLP; shift, gain or gate; step; width]. It depends on the ODE step alone."""
    width = times.shape[1]
    tables: Tensor = linear(times, *weights.pair("adaLN_modulation.1", 9 * width, width)).unflatten(1, (3, 3, width))
    tables[:, :, 1] += 1
    return tables.permute(1, 2, 0, 3)[[0, 2, 1]].contiguous()  # the file has the MLP's second


class _DitBlock:
    """Attention, convolution and MLP on [branch, time, width], so that both branches share every matrix product."""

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

    def __call__(self, h: Tensor, step: int, cache: Tensor, history: Tensor, plan: DitPlan, mask: Tensor) -> None:
        """Update `h` in place."""
        attention_norm, conv_norm, mlp_norm = self._norms[step]
        attention_gate, conv_gate, mlp_gate = self._gates[step]
        query, key, value = split_heads(self._qkv(attention_norm(h)), 3 * self._heads).chunk(3, dim=1)
        cache[0].index_copy_(2, plan.cache.new, self._key_norm(key))
        cache[1].index_copy_(2, plan.cache.new, value)
        h.addcmul_(attention_gate, self._out(attend(self._query_norm(query), cache[0], cache[1], mask)))

        x = mish(self._conv_norm(self._conv1.causal(conv_norm(h), history[0], plan.tail)))
        h.addcmul_(conv_gate, self._conv2.causal(x, history[1], plan.tail))
        h.addcmul_(mlp_gate, self._narrow(self._widen(mlp_norm(h))))


class TorchBlocks:
    def __init__(self, blocks: Sequence[Weights], times: Tensor, size: int) -> None:
        self._blocks = [_DitBlock(weights, times, size) for weights in blocks]

    def begin(self, state: DitState, plan: DitPlan) -> Callable[[Tensor, int], Tensor]:
        """Begin a window. The result takes its rows through all the blocks, for one ODE step."""
        new, places = plan.cache
        mask = attention_mask(places >= 0, len(new), state.cache.dtype)
        caches = state.cache[..., : len(places), :]

        def run(h: Tensor, step: int) -> Tensor:
            for block, cache, history in zip(self._blocks, caches[step], state.history[step], strict=True):
                block(h, step, cache, history, plan, mask)
            return h

        return run
