"""What a GGUF file and a Hugging Face folder have in common: keys and tensors, under GGUF's names."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from omni_pipeline.errors import OmniError


class Stored(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def type_name(self) -> str:
        """Such as F16."""


class ModelFile(ABC):
    tensors: Mapping[str, Stored]

    def __init__(self, path: Path, source: Path | None = None) -> None:
        self.path = path
        self._name = source or path  # errors name the user's file, if this one was derived from it
        self.meta: dict[str, Any] = {}

    @property
    @abstractmethod
    def nbytes(self) -> int:
        """On disk."""

    @abstractmethod
    def floats(self, name: str, *shape: int) -> NDArray[np.float32]:
        """A tensor as float32, checked against `shape` if one is given."""

    @abstractmethod
    def rows(self, name: str, indexes: Sequence[int]) -> NDArray[np.float32]:
        """Some rows of a table that is too large to keep in memory."""

    def error(self, problem: str) -> OmniError:
        return OmniError(f"{self._name}: {problem}")

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self.tensors:
            raise self.error(f"not the expected model: it lacks the tensor {name}")
        return self.tensors[name].shape

    def expect(self, name: str, *shape: int) -> tuple[int, ...]:
        """Check a shape, in which -1 is any size, and return it filled in. Writers differ on axes of size 1."""
        found = self.shape(name)
        candidates = [(1,) * (len(shape) - len(found)) + found, tuple(size for size in found if size != 1)]
        for sizes in candidates:
            if len(sizes) == len(shape) and all(want in (-1, got) for want, got in zip(shape, sizes, strict=True)):
                return sizes
        wanted = ", ".join("any" if size < 0 else str(size) for size in shape)
        raise self.error(f"does not match the other model files: {name} is {list(found)}, not [{wanted}]")

    def count(self, prefix: str) -> int:
        """How many numbered layers there are under `prefix`."""
        numbers = {name[len(prefix) :].split(".")[0] for name in self.tensors if name.startswith(prefix)}
        return 1 + max((int(number) for number in numbers if number.isdigit()), default=-1)
