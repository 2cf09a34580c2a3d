"""What the torch modules share: the device, and layers read from a weights file."""

from __future__ import annotations

import platform
from dataclasses import dataclass, replace
from typing import Literal, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from omni_pipeline.events import Floats
from omni_pipeline.runtime.placement import Placement

Gelu = Literal["erf", "tanh"]
ONEDNN = platform.machine() == "x86_64" and torch.backends.mkldnn.is_available()
_TYPICAL_ROWS = 100


def bind(placement: Placement) -> torch.device:
    """Give the calling thread its device and its own OpenMP team size."""
    # torch sets a thread up on first use from a process-wide count, which would undo the line after.
    torch.get_num_threads()
    torch.set_num_threads(placement.threads)
    device = torch.device(placement.device)
    if device.type != "cpu":
        getattr(torch, device.type).set_device(device)
    return device


def to_numpy(values: Tensor) -> Floats:
    """The copy to the host also waits for the device, so a stage's time covers its work."""
    return np.asarray(values.cpu().contiguous().numpy(), np.float32)


class Linear:
    """`x @ weight.T + bias`, then GELU in the form named, if any.

    On x86 the weight is packed once for oneDNN; BLAS would pack it on every call.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None = None, *, gelu: Gelu | None = None) -> None:
        self._bias, self._gelu = bias, gelu
        self._packed = weight.device.type == "cpu" and ONEDNN
        self._weight = weight.contiguous()
        if self._packed:
            self._weight = torch.ops.mkldnn._reorder_linear_weight(self._weight, _TYPICAL_ROWS)

    def __call__(self, x: Tensor) -> Tensor:
        if self._packed:
            y: Tensor = torch.ops.mkldnn._linear_pointwise(x, self._weight, self._bias, "none", [], "")
        else:
            y = functional.linear(x, self._weight, self._bias)
        return functional.gelu(y, approximate="tanh" if self._gelu == "tanh" else "none") if self._gelu else y


class Conv:
    """An unpadded convolution over the rows of [..., time, channels], as one matrix product."""

    def __init__(self, weight: Tensor, bias: Tensor, stride: int = 1, *, gelu: Gelu | None = None) -> None:
        self._kernel, self._stride = weight.shape[2], stride
        self._linear = Linear(weight.transpose(1, 2).flatten(1), bias, gelu=gelu)

    def __call__(self, x: Tensor) -> Tensor:
        return self._linear(x.unfold(-2, self._kernel, self._stride).transpose(-1, -2).flatten(-2).contiguous())

    def causal(self, x: Tensor, history: Tensor) -> Tensor:
        """Run over history and `x`, and leave the newest rows in `history`."""
        joined = torch.cat([history, x], dim=-2)
        history.copy_(joined[..., -history.shape[-2] :, :])
        return self(joined)


@dataclass(frozen=True)
class Norm:
    weight: Tensor
    bias: Tensor
    eps: float

    def __call__(self, x: Tensor) -> Tensor:
        return functional.layer_norm(x, self.weight.shape, self.weight, self.bias, self.eps)


class TensorSource(Protocol):
    def floats(self, name: str, *shape: int) -> Floats:
        """A tensor, checked against `shape`, in which -1 is any size."""


@dataclass(frozen=True)
class Weights:
    """A part of a file, on its way to a device. Every shape is checked, so a wrong file is named at load."""

    file: TensorSource
    device: torch.device
    prefix: str = ""

    def under(self, prefix: str) -> Weights:
        return replace(self, prefix=f"{self.prefix}{prefix}.")

    def tensor(self, name: str, *shape: int) -> Tensor:
        return torch.from_numpy(self.file.floats(self.prefix + name, *shape)).to(self.device)

    def pair(self, name: str, *shape: int) -> tuple[Tensor, Tensor]:
        weight = self.tensor(f"{name}.weight", *shape)
        return weight, self.tensor(f"{name}.bias", len(weight))

    def linear(self, name: str, outputs: int, inputs: int, gelu: Gelu | None = None) -> Linear:
        return Linear(*self.pair(name, outputs, inputs), gelu=gelu)

    def norm(self, name: str, width: int, eps: float) -> Norm:
        return Norm(*self.pair(name, width), eps)


def joined(*layers: tuple[Tensor, Tensor]) -> Linear:
    """Several layers with one input as a single product."""
    return Linear(*(torch.cat(parts) for parts in zip(*layers, strict=True)))


def split_heads(x: Tensor, heads: int) -> Tensor:
    """[..., time, heads * size] -> [..., heads, time, size]"""
    return x.view(*x.shape[:-1], heads, -1).transpose(-2, -3)


def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None) -> Tensor:
    """[..., heads, time, size] -> [..., time, heads * size]"""
    if query.dim() == 3:  # the fused kernels want a batch axis
        return attend(query[None], key[None], value[None], mask)[0]
    return functional.scaled_dot_product_attention(query, key, value, mask).transpose(-2, -3).flatten(-2)
