"""`hift.Ops` as a list of torch calls, for a vocoder that is placed on a device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from omni_pipeline.backends.builtin.device_function import DeviceFunction
from omni_pipeline.backends.builtin.layers import Target
from omni_pipeline.events import Floats

_ELEMENT_WISE: dict[str, Callable[..., Tensor]] = {
    "Add": torch.add,
    "Mul": torch.mul,
    "Min": torch.minimum,
    "Sin": torch.sin,
    "Cos": torch.cos,
    "Exp": torch.exp,
    "Elu": functional.elu,
}


class TorchOps:
    """Records on numbered [1, channels, time] tensors: the inputs come first, and then each call's result."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._inputs = 0
        self._calls: list[tuple[Callable[..., Tensor], list[int | Tensor]]] = []

    def input(self, channels: int) -> int:
        self._inputs += 1
        return self._inputs - 1

    def conv(self, x: int, weight: Floats, bias: Floats, *, stride: int, padding: int, dilation: int) -> int:
        convolve = partial(functional.conv1d, stride=stride, padding=padding, dilation=dilation)
        return self._product(convolve, x, weight, bias)

    def conv_transpose(self, x: int, weight: Floats, bias: Floats, *, stride: int, padding: int) -> int:
        return self._product(partial(functional.conv_transpose1d, stride=stride, padding=padding), x, weight, bias)

    def apply(self, name: str, *operands: int | Floats) -> int:
        return self._call(_ELEMENT_WISE[name], *(each if isinstance(each, int) else each[:, None] for each in operands))

    def leaky_relu(self, x: int, slope: float) -> int:
        return self._call(partial(functional.leaky_relu, negative_slope=slope), x)

    def reflect_start(self, x: int) -> int:
        return self._call(lambda y: torch.cat([y[..., 1:2], y], dim=-1), x)

    def compile(self, output: int, examples: Sequence[Sequence[Floats]] = ()) -> Callable[..., Floats]:
        calls = list(enumerate(self._calls, self._inputs))
        last_use: dict[int, int] = {}  # each value is freed after the last call that reads it
        for at, (_, operands) in calls:
            last_use |= {each: at for each in operands if isinstance(each, int)}

        def run(*inputs: Tensor) -> Tensor:
            values = {at: each[None] for at, each in enumerate(inputs)}
            for at, (function, operands) in calls:
                values[at] = function(*(values[each] if isinstance(each, int) else each for each in operands))
                values = {key: value for key, value in values.items() if key == output or last_use[key] > at}
            return values[output][0]

        compiled = DeviceFunction(run, self._target, "the vocoder")
        compiled.capture(examples)
        return compiled

    def _product(self, function: Callable[..., Tensor], x: int, *constants: Floats) -> int:
        dtype = self._target.dtype
        weight, bias = (torch.tensor(each, device=self._target.device, dtype=dtype) for each in constants)
        return self._call(lambda y: function(y.to(dtype), weight, bias).float(), x)

    def _call(self, function: Callable[..., Tensor], *operands: int | Floats) -> int:
        device = self._target.device
        bound = [each if isinstance(each, int) else torch.tensor(each, device=device) for each in operands]
        self._calls.append((function, bound))
        return self._inputs + len(self._calls) - 1
