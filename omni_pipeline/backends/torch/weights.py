"""A GGUF file's matrices on their way to a device. The host never holds more than one of them."""

from __future__ import annotations

import gguf
import torch
from gguf import GGMLQuantizationType as Kind
from torch import Tensor

from omni_pipeline.backends.builtin.layers import Target
from omni_pipeline.backends.torch.dimensions import unsupported
from omni_pipeline.weights.gguf_file import GgufFile

_FLOATS = {Kind.F32: torch.float32, Kind.F16: torch.float16, Kind.BF16: torch.bfloat16}
_VALUES_AT_ONCE = 1 << 22  # of a quantised matrix, as float32


def matrix(file: GgufFile, target: Target, name: str, rows: int, columns: int) -> Tensor:
    """In the target's type, whatever the file's. A size of -1 is any."""
    rows, columns = file.expect(name, rows, columns)
    kind = file.tensors[name].kind
    data = file.raw(name).reshape(rows, -1)
    if kind in _FLOATS:
        return torch.from_numpy(data).view(_FLOATS[kind]).to(target.device).to(target.dtype)
    result = torch.empty(rows, columns, dtype=target.dtype, device=target.device)
    step = max(_VALUES_AT_ONCE // columns, 1)
    for first in range(0, rows, step):
        try:
            values = gguf.dequantize(data[first : first + step], kind)
        except NotImplementedError:
            raise unsupported(file, f"{kind.name} weights") from None
        result[first : first + step] = torch.from_numpy(values).to(target.dtype)
    return result


def vector(file: GgufFile, target: Target, name: str, size: int) -> Tensor:
    """In float32."""
    return torch.from_numpy(file.floats(name, size)).to(target.device)


def pairs_to_halves(weight: Tensor, head_size: int) -> Tensor:
    """Reorder a Llama's Q or K rows. Its file has RoPE turn neighbouring channels, and ours turns a head's halves."""
    return weight.view(-1, head_size // 2, 2, weight.shape[1]).transpose(1, 2).reshape(weight.shape)
