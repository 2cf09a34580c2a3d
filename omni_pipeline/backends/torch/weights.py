"""A model's matrices on their way to a device. The host never holds more than one of them."""

from __future__ import annotations

from dataclasses import dataclass

import gguf
import torch
from gguf import GGMLQuantizationType as Kind
from torch import Tensor

from omni_pipeline.backends.builtin.layers import Linear, Target
from omni_pipeline.backends.torch.dimensions import unsupported
from omni_pipeline.backends.torch.quantised import Product, quantised_linear
from omni_pipeline.weights.gguf_file import GgufFile
from omni_pipeline.weights.hf_folder import HfFolder
from omni_pipeline.weights.model_file import ModelFile

_FLOATS = {Kind.F32: torch.float32, Kind.F16: torch.float16, Kind.BF16: torch.bfloat16}
_VALUES_AT_ONCE = 1 << 22


@dataclass(frozen=True)
class Loader:
    file: ModelFile
    target: Target
    quant: str | None = None

    def matrix(self, name: str, *shape: int, rows: range | None = None, columns: range | None = None) -> Tensor:
        """The whole or a part, as floats whatever the file holds. It must have this `shape`."""
        height, width = self.file.expect(name, *shape)
        rows = range(height) if rows is None else rows
        columns = range(width) if columns is None else columns
        dtype = torch.float16 if self.quant else self.target.dtype  # as float32, a head would take gigabytes
        result = torch.empty(len(rows), len(columns), dtype=dtype, device=self.target.device)
        step = max(_VALUES_AT_ONCE // width, 1)
        for first in range(0, len(rows), step):
            part = rows[first : first + step]
            values = self._read(name, part.start, part.stop)
            result[first : first + step] = values[:, columns.start : columns.stop].to(dtype)
        return result

    def vector(self, name: str, size: int) -> Tensor:
        """In float32."""
        return torch.from_numpy(self.file.floats(name, size)).to(self.target.device)

    def product(self, weight: Tensor) -> Product:
        return quantised_linear(self.target, weight, self.quant) if self.quant else Linear(self.target, weight)

    def _read(self, name: str, first: int, end: int) -> Tensor:
        if isinstance(self.file, HfFolder):
            return self.file.read(name, first, end)
        assert isinstance(self.file, GgufFile)
        kind = self.file.tensors[name].kind
        data = self.file.raw_rows(name, first, end)
        if kind in _FLOATS:
            return torch.from_numpy(data).view(_FLOATS[kind])
        try:
            return torch.from_numpy(gguf.dequantize(data, kind))
        except NotImplementedError:
            raise unsupported(self.file, f"{kind.name} weights") from None


def pairs_to_halves(weight: Tensor, head_size: int) -> Tensor:
    """Reorder a Llama's Q or K rows. Its GGUF has RoPE turn neighbouring channels, and ours turns a head's halves."""
    return weight.view(-1, head_size // 2, 2, weight.shape[1]).transpose(1, 2).reshape(weight.shape)
