"""Seeded tensors and a GGUF writer that holds one tensor in memory at a time.

Values come from PCG64's raw bits through exactly rounded arithmetic only, so a
seed gives the same weights on every numpy version and CPU.
"""

from __future__ import annotations

import math
import zlib
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from omni_pipeline.files import replacing

Array = NDArray[np.floating[Any]]
FloatType = type[np.float16] | type[np.float32]

F16 = np.float16
F32 = np.float32

_BLOCK = 1 << 20
_CODES = np.arange(1 << 16)
# The sum of two random bytes, scaled to mean 0 and variance 1.
_UNIT = ((_CODES >> 8) + (_CODES & 255) - 255) / math.sqrt((256 * 256 - 1) / 6)


@dataclass
class SeededTensor:
    """How one tensor is drawn. `shape` is in numpy order, the reverse of ggml's."""

    name: str
    shape: tuple[int, ...]
    dtype: FloatType
    std: float
    mean: float = 0.0
    edits: list[tuple[Any, float | Array]] = field(default_factory=list)  # an index, and the value to put there

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    def build(self, seed: int, stream: str) -> Array:
        """Draw the values, then apply the edits in place and in order."""
        key = [seed, zlib.crc32(stream.encode()), zlib.crc32(self.name.encode())]
        bits = np.random.PCG64(np.random.SeedSequence(key))
        # Drawn F32 values are exact in F16, so narrowing them loses nothing.
        table = (self.mean + self.std * _UNIT).astype(F16).astype(self.dtype)
        flat = np.empty(math.prod(self.shape), self.dtype)
        for start in range(0, flat.size, _BLOCK):
            part = flat[start : start + _BLOCK]
            codes = bits.random_raw(math.ceil(part.size / 4)).astype("<u8", copy=False).view("<u2")
            np.take(table, codes[: part.size], out=part, mode="wrap")
        values = flat.reshape(self.shape)
        for index, value in self.edits:
            values[index] = value
        return values


class SeededFile:
    """One GGUF file in the making. Metadata goes straight to `meta`."""

    def __init__(self, architecture: str, stream: str) -> None:
        self.meta = gguf.GGUFWriter(None, architecture)
        self.stream = stream
        self.tensors: dict[str, SeededTensor] = {}

    def add(self, name: str, shape: tuple[int, ...], dtype: FloatType, std: float, mean: float = 0.0) -> None:
        self.tensors[name] = SeededTensor(name, shape, dtype, std, mean)

    def matrix(self, name: str, rows: int, cols: int, gain: float = 1.0, dtype: FloatType = F16) -> None:
        """Add `name.weight`, which maps inputs of RMS 1 to outputs of RMS `gain`."""
        self.add(f"{name}.weight", (rows, cols), dtype, gain / math.sqrt(cols))

    def linear(self, name: str, rows: int, cols: int, gain: float = 1.0, dtype: FloatType = F16) -> None:
        self.add(f"{name}.bias", (rows,), F32, 0.3 * gain)
        self.matrix(name, rows, cols, gain, dtype)

    def rms_norm(self, name: str, width: int, gain: float = 1.0) -> None:
        self.add(f"{name}.weight", (width,), F32, 0.2 * gain, mean=gain)

    def layer_norm(self, name: str, width: int) -> None:
        self.add(f"{name}.bias", (width,), F32, 0.2)
        self.rms_norm(name, width)

    def put(self, name: str, index: Any, value: float | Array) -> None:
        """Overwrite `tensor[index]` once it is drawn."""
        self.tensors[name].edits.append((index, value))

    def clear_outputs(self, name: str, rows: slice) -> None:
        """Make the layer `name` write exact zeros to the channels `rows`."""
        for part in (f"{name}.weight", f"{name}.bias"):
            if part in self.tensors:
                self.put(part, rows, 0.0)

    def write(self, path: Path, seed: int) -> None:
        """Draw and write the tensors. The file appears under its name only once it is whole."""
        path.parent.mkdir(parents=True, exist_ok=True)
        for tensor in self.tensors.values():
            self.meta.add_tensor_info(tensor.name, tensor.shape, np.dtype(tensor.dtype), tensor.nbytes)
        with replacing(path) as partial, closing(self.meta):
            self.meta.write_header_to_file(partial)
            self.meta.write_kv_data_to_file()
            self.meta.write_ti_data_to_file()
            for tensor in self.tensors.values():
                self.meta.write_tensor_data(tensor.build(seed, self.stream))


@dataclass(frozen=True)
class Stack:
    """The dimensions of one transformer."""

    layers: int
    width: int
    ffn: int
    heads: int
    kv_heads: int

    @property
    def branch_gain(self) -> float:
        """The scale of each residual branch that keeps the sum's RMS the same at any depth."""
        return 1.4 / math.sqrt(self.layers)
