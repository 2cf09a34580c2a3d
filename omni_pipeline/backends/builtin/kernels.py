"""Forms of the DiT's layers that do the same mathematics with less arithmetic but more calls, which suits a CPU."""

from __future__ import annotations

import torch
from torch import Tensor

from omni_pipeline.backends.builtin.layers import Conv, Linear, Target


class PairedConv(Conv):
    """Winograd's F(2, 3): a kernel of three over an even number of rows, in four products for two rows, not six."""

    def __init__(self, target: Target, weight: Tensor, bias: Tensor) -> None:
        left, middle, right = weight.unbind(2)
        self._products = (
            Linear(target, left),
            Linear(target, (left + middle + right) / 2, bias),
            Linear(target, (left - middle + right) / 2),
            Linear(target, right),
        )

    def __call__(self, x: Tensor) -> Tensor:
        a, b, c, d = x[..., :-2:2, :], x[..., 1:-2:2, :], x[..., 2::2, :], x[..., 3::2, :]
        inputs = a - c, b + c, c - b, b - d
        first, second, third, fourth = (product(each) for product, each in zip(self._products, inputs, strict=True))
        pairs = first.new_empty(*first.shape[:-1], 2, first.shape[-1])
        torch.add(first.add_(second), third, out=pairs[..., 0, :])
        torch.sub(second.sub_(third), fourth, out=pairs[..., 1, :])
        return pairs.flatten(-3, -2)


def mish(x: Tensor) -> Tensor:
    """x tanh(ln(1 + e^x)), with one transcendental function in place of three."""
    return x.addcdiv(x, x.exp().add_(1).square_().add_(1), value=-2)
