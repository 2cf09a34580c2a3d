"""`llm_quant`: a smaller copy of the LLM, made once by llama.cpp and kept in the cache."""

from __future__ import annotations

import logging
import subprocess
import sys
from pathlib import Path

from gguf import GGMLQuantizationType as Kind

from omni_pipeline.runtime.placement import Placement
from omni_pipeline.weights.cache import derived
from omni_pipeline.weights.gguf_file import GgufFile
from omni_pipeline.weights.hub import require_space

_FORMAT_VERSION = 1
# The only two that ggml-cann computes on an NPU. It would send a K-quant to the CPU.
_KINDS = {"int8": Kind.Q8_0, "int4": Kind.Q4_0}
_MOST_BYTES = 34 / 32  # for each value, as Q8_0
_PROGRAM = Path(__file__).with_name("llama_quantise.py")

_log = logging.getLogger(__name__)


def quantised(file: GgufFile, name: str | None, placement: Placement) -> GgufFile:
    """The file to load, for `llm_quant` of this `name`."""
    if name is None:
        return file
    if kinds := {info.kind for info in file.tensors.values()} - {Kind.F32, Kind.F16, Kind.BF16}:
        raise file.error(f"it is {min(kinds).name} already; --llm-quant takes an F16, BF16 or F32 model")
    if placement.device.startswith("npu"):
        _log.warning("warning: on an NPU, --llm-quant %s saves memory and not time: F16 is as fast or faster", name)

    def write(path: Path) -> None:
        values = sum(info.nbytes // (4 if info.kind == Kind.F32 else 2) for info in file.tensors.values())
        require_space(path.parent, round(values * _MOST_BYTES))
        _log.info("quantising %s to %s; this happens once", file.path.name, name)
        # In a process of its own, since this one may hold llama.cpp-omni's ggml, and Ctrl-C must not wait for minutes.
        words = [sys.executable, "-P", _PROGRAM, file.path, path, _KINDS[name].name, placement.threads]
        done = subprocess.run([*map(str, words)], capture_output=True, text=True, errors="replace")
        if done.returncode:
            reason = next((line for line in done.stderr.splitlines() if "failed" in line), f"exit {done.returncode}")
            raise file.error(f"llama.cpp cannot quantise it: {reason}")

    return GgufFile(derived(file.path, f"{name}.gguf", _FORMAT_VERSION, write), file.path)
