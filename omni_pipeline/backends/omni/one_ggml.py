"""Keeps a process to one ggml. Copies share library names, so a second would run on parts of the first."""

from __future__ import annotations

import sys
from pathlib import Path

import psutil

from omni_pipeline.errors import OmniError


class _RefuseLlamaCpp:
    """An import hook, since importing llama-cpp-python is what loads its libraries."""

    @staticmethod
    def find_spec(name: str, *_: object) -> None:
        if name == "llama_cpp":
            raise OmniError("this process has loaded llama.cpp-omni: the builtin llama.cpp needs a process of its own")


def claim_ggml(libraries: Path) -> None:
    """Refuse any ggml but the one in that folder, now and later. Call this before loading it."""
    own = (libraries / "libggml-base.so").resolve()
    for mapped in psutil.Process().memory_maps():
        path = Path(mapped.path)
        if path.name.startswith("libggml-base.so") and path != own:
            raise OmniError(f"this process has loaded another ggml ({path}): llama.cpp-omni needs a process of its own")
    if _RefuseLlamaCpp not in sys.meta_path:
        sys.meta_path.insert(0, _RefuseLlamaCpp)
