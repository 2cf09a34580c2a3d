"""From a device's name in the settings to one that exists, and binding a thread to it."""

from __future__ import annotations

import logging
import os
import shutil
from contextlib import suppress

from omni_pipeline.devices.ascend import process
from omni_pipeline.devices.ascend.process import MissingDeviceError
from omni_pipeline.devices.ascend.smi import Smi
from omni_pipeline.devices.nvidia import find_gpus
from omni_pipeline.devices.tools import ToolError, ask
from omni_pipeline.errors import OmniError

# `import torch` would otherwise start torch_npu: too early on an NPU, and fatally where CANN is not set up.
os.environ.setdefault("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")

_log = logging.getLogger(__name__)


def resolve_device(name: str, built_for: str | None = None) -> str:
    """`cpu`, `cuda:N` or `npu:N`, with the process set up for it. Only `auto` may end on the CPU unasked.

    A backend that needs no torch names the kind that it was `built_for`, and checks the device itself.
    """
    kind, _, number = name.partition(":")
    index = int(number or 0)
    if kind == "cpu" or (kind == "auto" and built_for == "cpu"):
        return "cpu"
    missing = {}
    candidates = ["npu", "cuda"] if kind in ("auto", "gpu") else [kind]
    for each in candidates:
        try:
            _open(each, index, built_for)
            return f"{each}:{index}"
        except MissingDeviceError as error:
            missing[each] = str(error)
    if kind != "auto":
        raise OmniError(f"device {name}: {'; '.join(missing.values())}. `omni-pipeline doctor` says how to mend it")
    for each in filter(is_fitted, missing):
        _log.warning("warning: this host has a card, but runs on the CPU: for %s, %s", each, missing[each])
    return "cpu"


def is_fitted(kind: str) -> bool:
    """Whether the driver lists a card, usable or not."""
    if kind == "npu":
        return bool(shutil.which("npu-smi") and Smi().chips())
    with suppress(ToolError):
        return ask("nvidia-smi", "--list-gpus").startswith("GPU")
    return False


def local_name(device: str) -> str:
    """The device as the libraries number it: the process sees one NPU only, whichever was asked for."""
    return "npu:0" if device.startswith("npu") else device


def bind_thread(device: str) -> None:
    """Bind the calling thread to `device`, before it does anything else: ACL's binding is not inherited."""
    if device != "cpu":
        import torch

        getattr(torch, device.partition(":")[0]).set_device(local_name(device))


def _open(kind: str, index: int, built_for: str | None) -> None:
    if built_for not in (None, kind):
        raise MissingDeviceError(f"the llama.cpp-omni build has no {'CANN' if kind == 'npu' else 'CUDA'} backend")
    if kind == "npu":
        process.claim(index, with_torch=built_for is None)
    elif built_for is None:
        import torch

        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
        if not torch.version.cuda:
            raise MissingDeviceError("this torch was built without CUDA")
        if not count and (gpus := find_gpus()) and gpus.cuda < int(torch.version.cuda.partition(".")[0]):
            problem = (
                f"this torch is for CUDA {torch.version.cuda}, and driver {gpus.driver} runs only CUDA {gpus.cuda}"
            )
            raise MissingDeviceError(problem)
        if index >= count:
            raise MissingDeviceError(f"torch sees {count} CUDA device(s), numbered from 0")
        torch.backends.cudnn.allow_tf32 = False  # what is asked for in float32 is computed in float32
