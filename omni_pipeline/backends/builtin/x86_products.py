"""Matrix products on x86, on weights that are packed once. BLAS would pack them again on every call."""

from __future__ import annotations

import platform
from collections.abc import Callable

import torch
from torch import Tensor

IS_AVAILABLE = platform.machine() == "x86_64" and torch.backends.mkldnn.is_available()
_HAS_HALF_PRODUCT = "fbgemm" in torch.backends.quantized.supported_engines  # it needs AVX2
_TYPICAL_ROWS = 100
_ROWS_CHECKED_AT_ONCE = 256


def packed_product(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    """`x @ weight.T + bias`, in float32.

    A weight that fits float16 exactly is kept so. FBGEMM widens it in registers, and reads half as much as oneDNN.
    """
    if _HAS_HALF_PRODUCT and _fits_float16(weight):
        halves = torch.ops.quantized.linear_prepack_fp16(weight, bias)
        return lambda x: torch.ops.quantized.linear_dynamic_fp16(x, halves)
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS)
    return lambda x: torch.ops.mkldnn._linear_pointwise(x, packed, bias, "none", [], "")


def _fits_float16(weight: Tensor) -> bool:
    """An infinity does not, since its difference is NaN. FBGEMM would clamp it, and so hide a damaged file."""
    parts = weight.split(_ROWS_CHECKED_AT_ONCE)
    return all(not (rows.half() - rows).any() for rows in parts)
