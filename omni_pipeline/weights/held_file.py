"""Tensors that were made in memory, for the code that takes a GGUF file."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from omni_pipeline.weights.gguf_file import GgufFile, TensorInfo


class HeldFile(GgufFile):
    """It is on no disk. `origin` is what it was made from, and stands for it in errors."""

    def __init__(self, origin: Path, meta: Mapping[str, Any], tensors: Mapping[str, NDArray[np.float32]]) -> None:
        self.path = self._name = origin
        self.meta = dict(meta)
        kind = gguf.GGMLQuantizationType.F32
        self.tensors = {name: TensorInfo(values.shape, kind, offset=0) for name, values in tensors.items()}
        self._values = {name: np.ascontiguousarray(values, np.float32) for name, values in tensors.items()}

    def raw(self, name: str) -> NDArray[np.uint8]:
        """The tensor's own memory, and not a copy."""
        self.shape(name)
        return self._values[name].view(np.uint8)
