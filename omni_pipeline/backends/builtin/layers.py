"""What the torch modules share: the device, and layers read from a weights file."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor
from torch.nn import functional

from omni_pipeline.backends.builtin import x86_products
from omni_pipeline.devices.choice import bind_thread, local_name
from omni_pipeline.events import Floats
from omni_pipeline.runtime.placement import Placement

Gelu = Literal["erf", "tanh"]
Attention = Callable[[Tensor, Tensor], Tensor]  # [row, head, size] and [row, key or value, head, size] -> [row, width]
_NPU = "npu"
_GELU_SLOPE = torch.tensor(math.sqrt(8 / math.pi))
_GELU_CUBIC = math.sqrt(8 / math.pi) * 0.044715


def bind(placement: Placement) -> torch.device:
    """Give the calling thread its device, its own stream there and its own OpenMP team size."""
    bind_thread(placement.device)
    # torch sets a thread up on first use from a process-wide count, which would undo the line after.
    torch.get_num_threads()
    torch.set_num_threads(placement.threads)
    device = torch.device(local_name(placement.device))
    if device.type != "cpu":
        # On the shared default stream, a stage would wait for the others' work and count it as its own.
        module = getattr(torch, device.type)
        module.set_stream(module.Stream(device))
    return device


@dataclass(frozen=True)
class Target:
    """Where and how a module computes."""

    device: torch.device
    dtype: torch.dtype = torch.float32  # of products and caches; residual sums stay in float32
    fixed: bool = False  # inputs and caches are padded and masked to one shape
    capture: bool = False

    @property
    def tuned(self) -> bool:
        """Whether to use the CPU's own forms. Otherwise the code is a device's, even on a CPU."""
        return self.device.type == "cpu" and self.dtype == torch.float32 and not self.fixed


def to_numpy(values: Tensor) -> Floats:
    """Copy to the host as float32. That also waits for this thread's stream, so a stage's time covers its work."""
    return np.asarray(values.cpu().float().contiguous().numpy(), np.float32)


class Linear:
    """`x @ weight.T + bias`, then GELU in the form named, if any."""

    def __init__(self, target: Target, weight: Tensor, bias: Tensor | None = None, gelu: Gelu | None = None) -> None:
        self._dtype = target.dtype
        self._gelu = gelu
        self._packed = target.tuned and x86_products.IS_AVAILABLE
        weight = weight.to(self._dtype).contiguous()
        bias = None if bias is None else bias.to(self._dtype)
        if self._packed:
            self._product = x86_products.packed_product(weight, bias)
        else:
            self._product = lambda x: functional.linear(x, weight, bias)

    def __call__(self, x: Tensor) -> Tensor:
        y = self._product(x.to(self._dtype))
        if self._gelu is None:
            return y
        if self._gelu == "tanh" and self._packed:  # the same curve; torch's tanh is slow on x86
            return torch.addcmul(_GELU_SLOPE, y, y, value=_GELU_CUBIC).mul_(y).sigmoid_().mul_(y)
        if self._gelu == "erf" and y.device.type == _NPU:  # there, torch's own GELU is always the tanh one
            exact: Tensor = torch.ops.npu.npu_gelu(y, approximate="none")
            return exact
        return functional.gelu(y, approximate="tanh" if self._gelu == "tanh" else "none")


class CausalPlan(NamedTuple):
    """A causal convolution over several streams, as rows of every stream's history followed by the batch."""

    taps: Any  # [row, kernel]: what each output reads
    tail: Any  # what becomes the history


def causal_plan(streams: int, kernel: int, batch: Sequence[tuple[int, int, int]]) -> CausalPlan:
    """`batch` has, for each stream in it: which it is, its rows, and how many of those are not padding."""
    tail = np.arange(streams * (kernel - 1)).reshape(streams, -1)
    taps = []
    start = tail.size
    for stream, rows, real in batch:
        order = np.concatenate([tail[stream], start + np.arange(rows)])
        taps.append(sliding_window_view(order, kernel))
        tail[stream] = order[real : real + kernel - 1]
        start += rows
    return CausalPlan(np.concatenate(taps), tail.ravel())


class Conv:
    """An unpadded convolution over the rows of [..., time, channels], as one matrix product."""

    def __init__(self, target: Target, weight: Tensor, bias: Tensor, stride: int = 1, gelu: Gelu | None = None) -> None:
        self._kernel = weight.shape[2]
        self._stride = stride
        self._linear = Linear(target, weight.transpose(1, 2).flatten(1), bias, gelu)

    def __call__(self, x: Tensor) -> Tensor:
        return self._linear(x.unfold(-2, self._kernel, self._stride).transpose(-1, -2).flatten(-2).contiguous())

    def at(self, x: Tensor, taps: Tensor) -> Tensor:
        """An output for each row of `taps`, which names the rows of `x` that it reads."""
        return self._linear(x.index_select(0, taps.flatten()).view(len(taps), -1))

    def causal(self, x: Tensor, history: Tensor, plan: CausalPlan) -> Tensor:
        """Run over `x` after `history`, which is [stream and time, channels] and is brought up to date."""
        joined = torch.cat([history, x])
        torch.index_select(joined, 0, plan.tail, out=history)
        return self.at(joined, plan.taps)


@dataclass(frozen=True)
class Norm:
    weight: Tensor
    bias: Tensor
    eps: float

    def __call__(self, x: Tensor) -> Tensor:
        return functional.layer_norm(x.to(self.weight.dtype), self.weight.shape, self.weight, self.bias, self.eps)


@dataclass(frozen=True)
class EncoderBlock:
    """Attention and then an MLP, each after a norm: the block of both Whisper and SigLIP."""

    heads: int
    attention_norm: Norm
    qkv: Linear
    out: Linear
    mlp_norm: Norm
    widen: Linear
    narrow: Linear

    def __call__(self, x: Tensor, attention: Attention) -> Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(1, (3, self.heads, -1))
        x = x + self.out(attention(qkv[:, 0], qkv[:, 1:]))
        return x + self.narrow(self.widen(self.mlp_norm(x)))


class TensorSource(Protocol):
    def floats(self, name: str, *shape: int) -> Floats:
        """A tensor, checked against `shape`, in which -1 is any size."""


@dataclass(frozen=True)
class Weights:
    """A part of a file, on its way to a device. Every shape is checked, so a wrong file is named at load."""

    file: TensorSource
    target: Target
    prefix: str = ""

    def under(self, prefix: str) -> Weights:
        return replace(self, prefix=f"{self.prefix}{prefix}.")

    def tensor(self, name: str, *shape: int) -> Tensor:
        return torch.from_numpy(self.file.floats(self.prefix + name, *shape)).to(self.target.device)

    def pair(self, name: str, *shape: int) -> tuple[Tensor, Tensor]:
        weight = self.tensor(f"{name}.weight", *shape)
        return weight, self.tensor(f"{name}.bias", len(weight))

    def linear(self, name: str, outputs: int, inputs: int, gelu: Gelu | None = None) -> Linear:
        return Linear(self.target, *self.pair(name, outputs, inputs), gelu)

    def product(self, weight: Tensor, bias: Tensor | None = None) -> Linear:
        return Linear(self.target, weight, bias)

    def joined(self, *layers: tuple[Tensor, Tensor]) -> Linear:
        """Several layers with one input as a single product."""
        return self.product(*(torch.cat(parts) for parts in zip(*layers, strict=True)))

    def conv(self, name: str, *shape: int, stride: int = 1, gelu: Gelu | None = None) -> Conv:
        return Conv(self.target, *self.pair(name, *shape), stride, gelu)

    def norm(self, name: str, width: int, eps: float, dtype: torch.dtype = torch.float32) -> Norm:
        """A layer norm whose input and output have `dtype`. It sums in float32 either way."""
        weight, bias = self.pair(name, width)
        return Norm(weight.to(dtype), bias.to(dtype), eps)


def wave_angles(positions: Tensor, waves: int) -> Tensor:
    """[n] -> [n, waves]: the angles of a sinusoidal position code."""
    return positions[:, None] * 10000.0 ** (-torch.arange(waves) / waves)


def split_heads(x: Tensor, heads: int) -> Tensor:
    """[..., time, heads * size] -> [..., heads, time, size]"""
    return x.view(*x.shape[:-1], heads, -1).transpose(-2, -3)


def attention_mask(visible: Tensor, queries: int) -> Tensor:
    """[..., keys] -> [..., queries, keys]. The NPU fuses attention only under booleans, with a row for each query."""
    return visible.unsqueeze(-2).expand(*visible.shape[:-1], queries, -1).contiguous()


def hiding_bias(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """A mask as numbers to add to the scores. They fit float16; an infinity has given NaN on the NPU."""
    return torch.where(visible, 0.0, -30_000.0).to(dtype)


def among_themselves(mask: Tensor | None) -> Attention:
    """Attention with no cache."""

    def attention(query: Tensor, keys_and_values: Tensor) -> Tensor:
        keys, values = keys_and_values.permute(1, 2, 0, 3)
        return attend(query.transpose(0, 1), keys, values, mask)

    return attention


def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None) -> Tensor:
    """[..., heads, time, size] -> [..., time, heads * size]"""
    if query.dim() == 3:  # the fused kernels want a batch axis
        return attend(query[None], key[None], value[None], mask)[0]
    return functional.scaled_dot_product_attention(query, key, value, mask).transpose(-2, -3).flatten(-2)
