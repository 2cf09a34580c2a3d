"""`llm_quant`: a matrix rounded as it loads, and multiplied by the device's own weight-only operator.

int8 has a scale for each row. int4 has a scale and a zero for each group of a row: weight = (code - 8) * scale + zero.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from omni_pipeline.backends.builtin.layers import Target
from omni_pipeline.errors import OmniError

Product = Callable[[Tensor], Tensor]

GROUP = 32
_MOST_ROWS = 32768  # of one product. The NPU's takes 65,535, and a head has more
_ROWS_ROUNDED_AT_ONCE = 256
_LEAST_SCALE = 1e-7  # for a row of zeros; float16 can hold it
_CUDA_TILES = 2  # of 16 columns each, packed together


def quantised_linear(target: Target, weight: Tensor, quant: str) -> Product:
    """`x @ weight.T`, in the target's type. `weight` is not kept."""
    kind = target.device.type
    if weight.shape[1] % GROUP or (quant == "int4" and len(weight) % 16):
        raise OmniError(f"llm_quant cannot divide this model's {list(weight.shape)} matrices into groups of {GROUP}")
    # torch's own operators are quick in bfloat16 alone.
    dtype = torch.bfloat16 if kind == "cpu" or (kind, quant) == ("cuda", "int4") else target.dtype
    rounding, product = (round_to_int8, _int8_product) if quant == "int8" else (round_to_int4, _int4_product)
    parts = []
    for part in weight.split(_MOST_ROWS):
        rounded = [rounding(rows.float(), dtype) for rows in part.split(_ROWS_ROUNDED_AT_ONCE)]
        parts.append(product(kind, *map(torch.cat, zip(*rounded, strict=True))))

    def linear(x: Tensor) -> Tensor:
        flat = x.flatten(0, -2).to(dtype).contiguous()
        y = parts[0](flat) if len(parts) == 1 else torch.cat([part(flat) for part in parts], dim=1)
        return y.to(target.dtype).view(*x.shape[:-1], -1)

    return linear


def round_to_int8(weight: Tensor, dtype: torch.dtype) -> tuple[Tensor, ...]:
    """Codes, and scales [rows]."""
    scales = (weight.abs().amax(1) / 127).clamp(min=_LEAST_SCALE).to(dtype)
    return (weight / scales[:, None]).round_().clamp_(-127, 127).to(torch.int8), scales


def round_to_int4(weight: Tensor, dtype: torch.dtype) -> tuple[Tensor, ...]:
    """Codes from 0 to 15, and scales and zeros [rows, groups]. Each range includes 0, which bounds zero / scale."""
    groups = weight.unflatten(1, (-1, GROUP))
    low, high = groups.amin(2).clamp(max=0), groups.amax(2).clamp(min=0)
    scales = ((high - low) / 15).clamp(min=_LEAST_SCALE).to(dtype)
    zeros = (low + 8 * scales).to(dtype)
    codes = (groups - zeros[..., None]).div_(scales[..., None]).round_().add_(8).clamp_(0, 15)
    return codes.flatten(1).to(torch.uint8), scales, zeros


def _int8_product(kind: str, codes: Tensor, scales: Tensor) -> Product:
    if kind == "npu":
        return partial(_on_npu, weight=codes.T, scales=scales)
    if kind == "cuda":  # torch's operator is missing there before 2.9, and naive since
        return lambda x: functional.linear(x, codes * scales[:, None])
    return lambda x: torch._weight_int8pack_mm(x, codes, scales)


def _int4_product(kind: str, codes: Tensor, scales: Tensor, zeros: Tensor) -> Product:
    if kind == "npu":  # there, weight = (code + offset) * scale, with codes from -8 to 7
        packed = torch.ops.npu.npu_convert_weight_to_int4pack((codes.int() - 8).T.contiguous())
        offsets = (zeros / scales).T.contiguous()
        return partial(_on_npu, weight=packed, scales=scales.T.contiguous(), offsets=offsets, group=GROUP)
    table = torch.stack([scales.T, zeros.T], dim=2).contiguous()
    if kind == "cuda":
        packed = torch._convert_weight_to_int4pack(codes[:, ::2] << 4 | codes[:, 1::2], _CUDA_TILES)
        return lambda x: torch._weight_int4pack_mm(x, packed, GROUP, table)
    packed = torch._convert_weight_to_int4pack_for_cpu(codes.int(), 1)
    return lambda x: torch._weight_int4pack_mm_for_cpu(x, packed, GROUP, table)


def _on_npu(x: Tensor, weight: Tensor, scales: Tensor, offsets: Tensor | None = None, group: int = 0) -> Tensor:
    y: Tensor = torch.ops.npu.npu_weight_quant_batchmatmul(x, weight, scales, offsets, antiquant_group_size=group)
    return y
