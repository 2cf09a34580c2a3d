"""Several arrays as one block of bytes, since each copy to or from a device is a launch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

_ALIGNMENT = 512  # bytes, as the devices' own allocators give


def _padded(size: int) -> int:
    return math.ceil(size / _ALIGNMENT) * _ALIGNMENT


class Packer:
    """Packs into one buffer, which for a card is pinned: an NPU would wait for a copy from ordinary memory."""

    def __init__(self, device: torch.device) -> None:
        self._pinned = device.type != "cpu"
        self._buffer = torch.empty(0, dtype=torch.uint8)

    def __call__(self, leaves: Sequence[Any]) -> Tensor:
        """The arrays among `leaves` as bytes on the host. The next call overwrites them."""
        arrays = [each for each in leaves if isinstance(each, np.ndarray)]
        size = sum(_padded(array.nbytes) for array in arrays)
        if size > len(self._buffer):
            self._buffer = torch.empty(size, dtype=torch.uint8, pin_memory=self._pinned)
        block = self._buffer.numpy()
        start = 0
        for array in arrays:
            block[start : start + array.nbytes].view(array.dtype).reshape(array.shape)[...] = array
            start += _padded(array.nbytes)
        return self._buffer[:size]


def unpack(block: Tensor, arguments: Sequence[Any]) -> Any:
    """`arguments`, with each array as a view of its place in `block`."""
    start = 0

    def view(array: NDArray[Any]) -> Tensor:
        nonlocal start
        piece = block[start : start + array.nbytes]
        start += _padded(array.nbytes)
        return piece.view(getattr(torch, array.dtype.name)).view(array.shape)

    return tree_map_only(np.ndarray, view, arguments)


class _Layout(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    nbytes: int

    @classmethod
    def of(cls, tensor: Tensor) -> _Layout:
        return cls(tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."), tensor.nbytes)


class Results:
    """What a step returned, still on the device: a tensor, None, or tuples of those."""

    def __init__(self, returned: Any) -> None:
        leaves, self._structure = tree_flatten(returned)
        tensors = [each.float() if each is not None and each.is_floating_point() else each for each in leaves]
        # Only the block is kept, so that a graph holds nothing else of the memory that it shares with others.
        self._layouts = [None if each is None else _Layout.of(each) for each in tensors]
        pieces = [each.contiguous().view(-1).view(torch.uint8) for each in tensors if each is not None]
        self.block = torch.cat(pieces) if pieces else torch.empty(0, dtype=torch.uint8)

    def read(self) -> Any:
        """Wait for the device, and give each tensor as a new array. Floats are float32, and other types are kept."""
        block = self.block.cpu().numpy()
        arrays: list[NDArray[Any] | None] = []
        start = 0
        for layout in self._layouts:
            if layout is None:
                arrays.append(None)
                continue
            arrays.append(block[start : start + layout.nbytes].copy().view(layout.dtype).reshape(layout.shape))
            start += layout.nbytes
        return tree_unflatten(arrays, self._structure)
