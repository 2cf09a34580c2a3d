"""The DiT's blocks in torch, as a device runs them."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor
from torch.nn.functional import linear, mish

from omni_pipeline.backends.builtin.layers import Norm, Weights, attend, attention_mask, split_heads


def modulation(weights: Weights, times: Tensor) -> Tensor:
    """[attention, convolution or MLP; shift, gain or gate; step; width]. It depends on the ODE step alone."""
    width = times.shape[1]
    tables: Tensor = linear(times, *weights.pair("adaLN_modulation.1", 9 * width, width)).unflatten(1, (3, 3, width))
    tables[:, :, 1] += 1
    return tables.permute(1, 2, 0, 3)[[0, 2, 1]].contiguous()  # the file has the MLP's second


class _Block:
    """Rows are [branch, time, width], so both branches share every matrix product."""

    def __init__(self, weights: Weights, times: Tensor, size: int) -> None:
        width, dtype = times.shape[1], weights.target.dtype
        self._heads = width // size
        steps = modulation(weights, times).unbind(2)
        self._norms = [[Norm(gain, shift, 1e-6) for shift, gain, _ in parts] for parts in steps]
        self._gates = [parts[:, 2].unbind() for parts in steps]
        self._qkv = weights.joined(*(weights.pair(f"attn.to_{name}", width, width) for name in "qkv"))
        self._query_norm, self._key_norm = (weights.norm(f"attn.{name}_norm", size, 1e-5, dtype) for name in "qk")
        self._out = weights.linear("attn.proj", width, width)
        self._conv1, self._conv2 = (weights.conv(f"conv.block.{n}", width, width, 3) for n in (1, 6))
        self._conv_norm = weights.norm("conv.block.3", width, 1e-5)
        self._widen, self._narrow = weights.linear("mlp.fc1", -1, width, "tanh"), weights.linear("mlp.fc2", width, -1)

    def __call__(
        self, h: Tensor, step: int, cache: Tensor, history: Tensor, tail: Tensor, new: Tensor, mask: Tensor
    ) -> None:
        """Update `h` in place. `cache` is [2, branch, heads, slots, size], and `history` [2, branch, 2, width]."""
        norms, gates = self._norms[step], self._gates[step]
        query, key, value = split_heads(self._qkv(norms[0](h)), 3 * self._heads).chunk(3, dim=1)
        cache[0].index_copy_(2, new, self._key_norm(key))
        cache[1].index_copy_(2, new, value)
        h.addcmul_(gates[0], self._out(attend(self._query_norm(query), cache[0], cache[1], mask)))

        x = mish(self._conv_norm(self._conv1.causal(norms[1](h), history[0], tail)))
        h.addcmul_(gates[1], self._conv2.causal(x, history[1], tail))
        h.addcmul_(gates[2], self._narrow(self._widen(norms[2](h))))


class TorchBlocks:
    def __init__(self, blocks: Sequence[Weights], times: Tensor, size: int) -> None:
        self._blocks = [_Block(weights, times, size) for weights in blocks]

    def use(self, cache: Tensor, history: Tensor) -> None:
        """The state to work on, in place. Both begin with [step, block]."""
        self._cache, self._history = cache, history

    def begin(self, tail: Tensor, new: Tensor, places: Tensor) -> None:
        """A window begins."""
        self._window, self._slots = (tail, new, attention_mask(places >= 0, len(new), self._cache.dtype)), len(places)

    def __call__(self, h: Tensor, step: int) -> Tensor:
        for block, cache, history in zip(self._blocks, self._cache[step], self._history[step], strict=True):
            block(h, step, cache[..., : self._slots, :], history, *self._window)
        return h
