"""Several arrays as one block of bytes, since each copy to or from a device is a wait."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

_ALIGNMENT = 512  # bytes, as the devices' own allocators give


def _padded(size: int) -> int:
    return math.ceil(size / _ALIGNMENT) * _ALIGNMENT


def pack(arguments: Sequence[Any]) -> Tensor:
    """The arrays among `arguments`, inside tuples too, as bytes on the host."""
    arrays = [each for each in tree_leaves(arguments) if isinstance(each, np.ndarray)]
    block = np.zeros(sum(_padded(array.nbytes) for array in arrays), np.uint8)
    start = 0
    for array in arrays:
        block[start : start + array.nbytes].view(array.dtype).reshape(array.shape)[...] = array
        start += _padded(array.nbytes)
    return torch.from_numpy(block)


def unpack(block: Tensor, arguments: Sequence[Any]) -> Any:
    """`arguments`, with each array as a view of its place in `block`."""
    start = 0

    def view(array: NDArray[Any]) -> Tensor:
        nonlocal start
        piece = block[start : start + array.nbytes]
        start += _padded(array.nbytes)
        return piece.view(getattr(torch, array.dtype.name)).view(array.shape)

    return tree_map_only(np.ndarray, view, arguments)


class Results:
    """What a step returned, still on the device: a tensor, None, or tuples of those."""

    def __init__(self, returned: Any) -> None:
        leaves, self._structure = tree_flatten(returned)
        self._leaves = [each.float() if each is not None and each.is_floating_point() else each for each in leaves]
        pieces = [each.contiguous().view(-1).view(torch.uint8) for each in self._leaves if each is not None]
        self.block = torch.cat(pieces) if pieces else torch.empty(0, dtype=torch.uint8)

    def read(self) -> Any:
        """Wait for the device, and give each tensor as a new array. Floats are float32, and other types are kept."""
        block = self.block.cpu().numpy()
        arrays: list[NDArray[Any] | None] = []
        start = 0
        for tensor in self._leaves:
            if tensor is None:
                arrays.append(None)
                continue
            piece = block[start : start + tensor.nbytes].copy()
            arrays.append(piece.view(str(tensor.dtype).removeprefix("torch.")).reshape(tensor.shape))
            start += tensor.nbytes
        return tree_unflatten(arrays, self._structure)
