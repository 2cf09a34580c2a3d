"""Checks that a llama.cpp decoder really runs on its device, for every backend. None of them loads a library.

llama.cpp reports every layer as offloaded even when it has left every matrix on the CPU.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

from omni_pipeline.devices.choice import local_name
from omni_pipeline.errors import OmniError
from omni_pipeline.weights.gguf_file import GgufFile
from omni_pipeline.weights.model_file import ModelFile

_ON_NPU = ("F32", "F16", "BF16", "Q8_0", "Q4_0")
_MIB = 1 << 20


def ggml_name(device: str) -> str:
    return local_name(device).replace("npu:", "CANN").replace("cuda:", "CUDA")


def check_loadable(file: GgufFile, device: str, layers: int, flash_attention: bool, kv_cache: str) -> None:
    """Refuse, from the header alone, what ggml-cann would leave to the CPU or abort on."""
    if device.startswith("npu"):
        kinds = {file.tensors[name].kind.name for name in offloaded(file, layers)}
        if refused := sorted(kinds.difference(_ON_NPU)):
            problem = f"its {' and '.join(refused)} weights would silently run on the CPU, not on {device}"
            raise file.error(f"{problem}; use the F16 file (Q8_0 and Q4_0 run too, but no faster)")
        if kv_cache != "f16":
            raise OmniError(f"kv_cache is {kv_cache}, and ggml-cann aborts on a quantised cache: use f16 on an NPU")
    if kv_cache != "f16" and not flash_attention:
        raise OmniError(f"kv_cache is {kv_cache}, which llama.cpp offers only with flash_attention=true")


def check_arrived(file: GgufFile, device: str, layers: int, log: Sequence[str]) -> None:
    """Refuse a model whose weights did not all reach the device, by the `log` of loading it."""
    if device == "cpu":
        return
    sizes = re.findall(rf"\b{ggml_name(device)} model buffer size = *([0-9.]+) MiB", "\n".join(log))
    arrived = sum(map(float, sizes))
    due = sum(file.tensors[name].nbytes for name in offloaded(file, layers)) / _MIB
    if arrived + 0.01 * len(sizes) < due:  # the log rounds
        raise file.error(f"only {arrived:.1f} of {due:.1f} MiB of its weights reached {device}; -v shows the log")


def check_splits(file: GgufFile, device: str, layers: int, log: Sequence[str]) -> None:
    """Refuse a graph with an operation that falls to the CPU, by the `log` of making the context."""
    blocks = file.count("blk.")
    if device == "cpu" or 0 <= layers <= blocks:
        return
    lines = [line.partition("splits = ")[2].partition(", ")[0] for line in log]
    splits = max(map(int, re.findall(r"(?<![=0-9])[0-9]+", " ".join(lines))), default=0)  # not the N of `bs=N`
    if splits > 2 * blocks + 1:  # such an operation splits the graph twice in each block
        advice = "try flash_attention=false; GGML_SCHED_DEBUG=2 with -v names the operation"
        raise file.error(f"its graph would leave {device} for the CPU in every block ({splits} splits): {advice}")


def nan_cause(device: str, flash_attention: bool) -> str:
    """The likely setting behind NaN from a decoder. Empty on the CPU, where no setting is known to cause it."""
    if device == "cpu":
        return ""
    if flash_attention:
        return f"flash_attention is the likely cause on {device}: set it to false, or set micro_batch=16"
    advice = "try micro_batch=16, which `omni-pipeline verify` checks"
    return f"{device} computed wrongly though flash_attention is off: {advice}"


def offloaded(file: ModelFile, layers: int) -> list[str]:
    """The matrices that llama.cpp is to put on a device: the output head first, then blocks from the last one back."""
    places = ["output.weight", *(f"blk.{block}." for block in reversed(range(file.count("blk."))))]
    chosen = tuple(places if layers < 0 else places[:layers])
    return [name for name, info in file.tensors.items() if len(info.shape) > 1 and name.startswith(chosen)]
