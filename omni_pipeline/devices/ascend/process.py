"""Sets the process up for one NPU. All of it must happen before ggml-cann or torch_npu first touches the runtime."""

from __future__ import annotations

import os
import re
import shutil
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from omni_pipeline.errors import OmniError
from omni_pipeline.text import one_line

VISIBLE = "ASCEND_RT_VISIBLE_DEVICES"
SOURCE_CANN = "source CANN's set_env.sh, usually /usr/local/Ascend/ascend-toolkit/set_env.sh"
MUST_BE_OFF = {
    "GGML_CANN_WEIGHT_NZ": "it gives empty and repeating replies",
    "GGML_CANN_ACL_GRAPH": "a copy on another stage's thread during a capture aborts the process",
}
_ON = ("on", "1", "yes", "y", "enable", "true")  # as ggml-cann reads them


class MissingDeviceError(OmniError):
    """A device cannot be used, for want of what the message names."""


@dataclass
class _Claim:
    index: int  # the N of the user's npu:N. To both runtimes the device is then number 0
    logical: int
    listed: str | None  # the variable as the user set it
    torch_started: bool = False


_claim: _Claim | None = None


def claim(index: int, *, with_torch: bool) -> None:
    """Make `npu:index` the only device that this process sees, and start torch_npu on it. It can be repeated."""
    global _claim
    if _claim and _claim.index != index:
        raise OmniError(f"device npu:{index}: this process already uses npu:{_claim.index}, and can use one NPU only")
    if with_torch and not find_spec("torch_npu"):
        raise _missing("torch-npu is not installed")
    before = os.environ.get(VISIBLE)
    wanted = _claim or _Claim(index, logical_number(index), before)
    if faults := variable_faults():
        raise OmniError(faults[0])
    os.environ.update(dict.fromkeys(MUST_BE_OFF, "off") | {VISIBLE: str(wanted.logical)})
    try:
        if with_torch and not wanted.torch_started:
            _start_torch(wanted.logical)
            wanted.torch_started = True
    except OmniError:
        os.environ.pop(VISIBLE)
        if before is not None:
            os.environ[VISIBLE] = before
        raise
    _claim = wanted


def logical_number(index: int) -> int:
    """The logical number of npu:N. N counts within ASCEND_RT_VISIBLE_DEVICES, as the user set it."""
    listed = _claim.listed if _claim else os.environ.get(VISIBLE)
    if listed is None:
        return index
    if not re.fullmatch(r"([0-9]+(,[0-9]+)*)?", listed):
        raise OmniError(f"{VISIBLE} should be logical numbers with commas and no spaces, not {listed!r}")
    numbers = [int(number) for number in listed.split(",") if number]
    if index >= len(numbers):
        raise MissingDeviceError(f"{VISIBLE}={listed} shows {len(numbers)} NPU(s), and npu:N counts those from 0")
    return numbers[index]


def torch_started() -> bool:
    return bool(_claim and _claim.torch_started)


def variable_faults() -> list[str]:
    on = [name for name in MUST_BE_OFF if os.environ.get(name, "").lower() in _ON]
    return [f"{name} is on, and {MUST_BE_OFF[name]}: unset it" for name in on]


def _missing(symptom: str) -> MissingDeviceError:
    """The error for `symptom`, led by what the host lacks."""
    causes = []
    if not shutil.which("npu-smi"):
        causes.append("there is no Ascend driver (npu-smi is not on PATH)")
    if not os.environ.get("ASCEND_TOOLKIT_HOME"):
        causes.append("CANN's set_env.sh has not been sourced")
    return MissingDeviceError(", ".join([*causes, symptom]))


def _start_torch(logical: int) -> None:
    """Start torch_npu. It must be the first caller of aclInit, since only that one configures the runtime."""
    # Newer releases then raise at an operator that the NPU lacks. `fallback.py` covers the older ones.
    os.environ.setdefault("TORCH_NPU_FALLBACK_CPU_DISABLE", "1")
    import torch

    try:
        import torch_npu  # noqa: F401 - adds torch.npu

        npu: Any = vars(torch)["npu"]
        count = npu.device_count()
        if count == 1:
            npu.init()
            npu.set_device(0)
            npu.config.allow_internal_format = False
            npu.set_compile_mode(jit_compile=False)  # else every new shape is compiled, for seconds
    except Exception as error:  # a wrong CANN or torch shows as any of several kinds
        reason = one_line(str(error).strip().partition("\n")[0])
        raise _missing(f"torch_npu cannot start ({reason})") from error
    if count > 1:
        raise OmniError(f"torch_npu was started with {count} NPUs visible: set {VISIBLE} to one before starting it")
    if not count:
        raise _missing(f"torch_npu sees no NPU {logical} (logical numbers count from 0, whatever the cards' numbers)")
