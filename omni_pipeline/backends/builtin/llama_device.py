"""Loads a llama.cpp model onto one device. As a program, it prints what the installed build can do, for `doctor`."""

from __future__ import annotations

import ctypes
import json
import re
from pathlib import Path

import llama_cpp
from gguf import GGMLQuantizationType

from omni_pipeline.backends.builtin import llama_log
from omni_pipeline.devices.ascend.install import REINSTALL
from omni_pipeline.devices.choice import bind_thread
from omni_pipeline.devices.ggml import check_arrived, check_loadable, ggml_name
from omni_pipeline.errors import OmniError
from omni_pipeline.weights.gguf_file import GgufFile

_ALL_LAYERS = 9999
# On a CPU llama.cpp makes a repacked copy of these, and a mapped file would stay resident beside it.
_REPACKED = (GGMLQuantizationType.Q4_0, GGMLQuantizationType.Q4_K)


def load_model(
    file: GgufFile, device: str, layers: int, flash_attention: bool, kv_cache: str
) -> llama_cpp.llama_model_p:
    bind_thread(device)
    check_loadable(file, device, layers, flash_attention, kv_cache)
    llama_log.listen()
    llama_cpp.llama_backend_init()
    # Without a list of its own, ending in null, llama.cpp would use every device that it finds.
    devices = (ctypes.c_void_p * 2)(None if device == "cpu" else _find(device))
    if flash_attention and device.startswith("npu") and not _has_mask_patch():
        raise OmniError(f"flash_attention gives NaN with this unpatched ggml-cann: turn it off, or {REINSTALL}")
    params = llama_cpp.llama_model_default_params()
    params.devices = ctypes.addressof(devices)
    params.n_gpu_layers = 0 if device == "cpu" else _ALL_LAYERS if layers < 0 else layers
    if device == "cpu" and any(info.kind in _REPACKED for info in file.tensors.values()):
        params.load_mode = llama_cpp.LLAMA_LOAD_MODE_NONE
    with llama_log.recording() as log:
        model: llama_cpp.llama_model_p | None = llama_cpp.llama_model_load_from_file(bytes(file.path), params)
    if not model:
        raise file.error(f"llama.cpp cannot load it: {llama_log.reason()}")
    try:
        check_arrived(file, device, layers, log)
    except OmniError:
        llama_cpp.llama_model_free(model)
        raise
    return model


def _handle(device: str) -> int | None:
    by_name = llama_cpp.llama_cpp._lib.ggml_backend_dev_by_name
    by_name.restype = ctypes.c_void_p
    handle: int | None = by_name(ggml_name(device).encode())
    return handle


def _find(device: str) -> int:
    if handle := _handle(device):
        return handle
    mend = REINSTALL if device.startswith("npu") else "see docs/install.md, or ask for --device cpu"
    raise OmniError(f"device {device}: llama-cpp-python has no {ggml_name(device)} backend; {mend}")


def _has_mask_patch() -> bool:
    """Whether the loaded ggml-cann calls an operator that only the attention mask patch uses."""
    paths = set(re.findall(r"/.*/libggml-cann\.so.*", Path("/proc/self/maps").read_text()))
    return any(b"aclnnLtScalar" in Path(path).read_bytes() for path in paths)


if __name__ == "__main__":
    llama_cpp.llama_backend_init()
    kinds = [kind for kind in ("npu", "cuda") if _handle(f"{kind}:0")]
    print("\n" + json.dumps({"version": llama_cpp.__version__, "kinds": kinds, "patched": _has_mask_patch()}))
