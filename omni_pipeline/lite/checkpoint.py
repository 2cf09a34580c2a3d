"""A safetensors file of transformers, under the names that our own layers ask for."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from safetensors import safe_open

from omni_pipeline.events import Floats


class Checkpoint:
    """A `TensorSource`. `names` maps parts of our names to the file's."""

    def __init__(self, path: Path, names: Mapping[str, str]) -> None:
        self._file = safe_open(path, "pt")
        self._names = names

    def floats(self, name: str, *shape: int) -> Floats:
        for ours, theirs in self._names.items():
            name = name.replace(ours, theirs)
        # A copy, so that no tensor keeps the whole file mapped.
        return np.array(self._file.get_tensor(f"model.{name}").float().numpy())
