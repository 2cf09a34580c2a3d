"""Keeps a process to one ggml. Copies share library names, so a second would run on parts of the first."""

from __future__ import annotations

import re
import sys
from pathlib import Path

from omni_pipeline.errors import OmniError

_MAPS = Path("/proc/self/maps")


class _RefuseLlamaCpp:
    """An import hook, since importing llama-cpp-python is what loads its libraries."""

    @staticmethod
    def find_spec(name: str, *_: object) -> None:
        if name == "llama_cpp":
            raise OmniError("this process has loaded llama.cpp-omni: the builtin llama.cpp needs a process of its own")


def claim_ggml(libraries: Path) -> None:
    """Call this before loading the ggml in that folder."""
    own = (libraries / "libggml-base.so").resolve()
    for path in re.findall(r" (/.*/libggml-base\.so[.0-9]*)$", _MAPS.read_text(errors="surrogateescape"), re.M):
        if Path(path) != own:
            raise OmniError(f"this process has loaded another ggml ({path}): llama.cpp-omni needs a process of its own")
    if _RefuseLlamaCpp not in sys.meta_path:
        sys.meta_path.insert(0, _RefuseLlamaCpp)
