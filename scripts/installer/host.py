"""The facts about this machine that a plan is made from."""

from __future__ import annotations

import os
import platform
import re
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from omni_pipeline.devices.ascend.install import soc_name
from omni_pipeline.devices.ascend.smi import Smi
from omni_pipeline.devices.ascend.toolkit import toolkit_home, toolkit_version
from omni_pipeline.devices.nvidia import Gpus, find_gpus
from omni_pipeline.devices.tools import ToolError, ask
from omni_pipeline.errors import OmniError
from scripts.installer.wishes import Wishes


@dataclass(frozen=True)
class Cann:
    home: Path
    version: str | None


@dataclass(frozen=True)
class Host:
    processor: str  # as `uname -m` has it
    system: str = "Linux"
    has_compiler: bool = True
    soc: str | None = None  # the first NPU, such as Ascend910B3
    cann: Cann | None = None
    why_no_cann: str = ""
    gpus: Gpus | None = None
    nvcc: tuple[int, int] | None = None
    silent_tools: tuple[str, ...] = ()  # of npu-smi and nvidia-smi, those that are here but list no card


def find_host(wishes: Wishes) -> Host:
    """A driver's tool is asked only if its card could be chosen."""
    ask_npu = wishes.accelerator in ("", "npu") and shutil.which("npu-smi")
    ask_gpu = wishes.accelerator in ("", "cuda") and shutil.which("nvidia-smi")
    chips = Smi().chips() if ask_npu else []
    gpus = find_gpus() if ask_gpu else None
    silent_tools = []
    if ask_npu and not chips:
        silent_tools.append("npu-smi")
    if ask_gpu and not gpus:
        silent_tools.append("nvidia-smi")
    cann, why_no_cann = None, ""
    try:
        home = toolkit_home()
        cann = Cann(home, toolkit_version(home))
    except OmniError as fault:
        why_no_cann = str(fault)
    compiler, *_ = os.environ.get("CXX", "").split() or ["c++"]
    return Host(
        processor=platform.machine(),
        system=platform.system(),
        has_compiler=bool(shutil.which(compiler)),
        soc=soc_name(chips[0]) if chips else None,
        cann=cann,
        why_no_cann=why_no_cann,
        gpus=gpus,
        nvcc=_nvcc_release(),
        silent_tools=tuple(silent_tools),
    )


def _nvcc_release() -> tuple[int, int] | None:
    with suppress(ToolError):
        if found := re.search(r"release ([0-9]+)\.([0-9]+)", ask(os.environ.get("CUDACXX") or "nvcc", "--version")):
            return int(found[1]), int(found[2])
    return None
