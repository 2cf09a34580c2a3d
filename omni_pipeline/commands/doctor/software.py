"""CANN, torch and the llama.cpp builds."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Iterator

from omni_pipeline.commands.doctor.finding import Finding, error, ok, warning
from omni_pipeline.devices.ascend import toolkit
from omni_pipeline.devices.ascend.install import LLAMA_CPP_PYTHON, REINSTALL
from omni_pipeline.devices.ascend.patches import patch_tree
from omni_pipeline.devices.ascend.process import SOURCE_CANN, variable_faults
from omni_pipeline.devices.tools import ToolError, ask
from omni_pipeline.errors import OmniError
from omni_pipeline.recorder.host import versions
from omni_pipeline.settings import Settings

_PATIENCE_S = 180
_START = """
import sys
from omni_pipeline.devices.choice import local_name, resolve_device
from omni_pipeline.errors import OmniError
try:
    device = resolve_device(sys.argv[1])
except OmniError as error:
    sys.exit(str(error).partition(". `omni-pipeline doctor`")[0])
import torch
ones = torch.ones(64, 64, device=local_name(device))
if (ones @ ones).sum().item() != 64**3:
    sys.exit("a matrix product came out wrong")
"""
_SETUP = "run `make setup ACCELERATOR={}`, which replaces what does not suit this host"


def check_variables() -> Iterator[Finding]:
    for fault in variable_faults():
        yield error("variables", *fault.rsplit(": ", 1))
    if os.environ.get("CPU_AFFINITY_CONF", "0") != "0":
        yield warning("variables", "CPU_AFFINITY_CONF makes torch_npu pin threads by a rule of its own", "unset it")
    if os.environ.get("ASCEND_LAUNCH_BLOCKING") == "1":
        yield warning("variables", "ASCEND_LAUNCH_BLOCKING makes every operator wait", "unset it")


def check_cann(*, with_torch: bool) -> Iterator[Finding]:
    cann = None
    try:
        home = toolkit.toolkit_home()
    except OmniError as fault:
        yield error("CANN", str(fault).removesuffix(f": {SOURCE_CANN}"), SOURCE_CANN)
    else:
        cann = toolkit.toolkit_version(home)
        yield ok("CANN", f"{cann or 'a version that no file states'}, in {home}")
    if with_torch:
        yield check_pair(cann, versions().get("torch"), versions().get("torch-npu"))


def check_pair(cann: str | None, torch: str | None, torch_npu: str | None) -> Finding:
    releases, basis = toolkit.pairing_for(cann or "")
    fitting = [each for each in releases if toolkit.torch_for(each) == toolkit.torch_for(torch or "")] or releases
    mend = "install the torch-npu that the vendor lists for your CANN, and the CPU build of torch of the same number"
    if fitting:
        by_hand = f"pip install torch-npu=={fitting[0]}, on the CPU build of torch=={toolkit.torch_for(fitting[0])}"
        mend = f"run `make setup ACCELERATOR=npu`, or {by_hand}"
    pair = f"torch-npu {torch_npu} with torch {torch}"
    if not torch_npu or not torch:
        return error("torch-npu", f"{'torch-npu' if torch else 'torch'} is not installed", mend)
    if toolkit.torch_for(torch_npu) != toolkit.torch_for(torch):
        return error("torch-npu", f"{pair}: their numbers must be the same", mend)
    if not releases:
        return warning("torch-npu", f"{pair}; which releases suit CANN {cann or 'here'} is not known", mend)
    if torch_npu.partition("+")[0] not in releases:
        return warning("torch-npu", f"{pair} is not listed for CANN {cann}", mend)
    return ok("torch-npu", f"{pair}, {basis}")


def check_torch(device: str) -> Iterator[Finding]:
    """Start the device as a run would, and compute on it."""
    kind = device.partition(":")[0]
    version = versions().get("torch")
    if kind == "cpu":
        yield ok("torch", version) if version else error("torch", "it is not installed", _SETUP.format(kind))
    elif kind == "cuda" or "torch-npu" in versions():
        try:
            _python("-c", _START, device)
        except ToolError as fault:
            yield error("torch", fault.reason, f"mend the findings above, or else {_SETUP.format(kind)}")
        else:
            yield ok("torch", f"{version} computes on {device}")


def check_llama(kind: str) -> Iterator[Finding]:
    mend = REINSTALL if kind == "npu" else _SETUP.format(kind)
    if "llama-cpp-python" not in versions():
        yield error("llama.cpp", "it is not installed", f"pass --backend torch, which needs none, or {mend}")
        return
    try:
        build = json.loads(_python("-m", "omni_pipeline.backends.builtin.llama_device").splitlines()[-1])
    except ToolError as fault:
        lacks_cann = any(name in fault.reason for name in ("libascendcl", "libnnopbase", "libopapi"))
        yield error("llama.cpp", f"it does not load: {fault.reason}", SOURCE_CANN if lacks_cann else mend)
        return
    name = f"llama-cpp-python {build['version']}"
    if name.replace(" ", "==") != LLAMA_CPP_PYTHON:
        yield error("llama.cpp", f"{name} is installed, not {LLAMA_CPP_PYTHON}", mend)
    elif kind not in ("cpu", *build["kinds"]):
        yield error("llama.cpp", f"{name} has no {'CANN' if kind == 'npu' else 'CUDA'} device", mend)
    elif kind == "npu" and not build["patched"]:
        yield warning("llama.cpp", f"{name} has CANN but not the patches, so flash attention is refused", mend)
    else:
        kinds = ", ".join(["cpu", *build["kinds"]])
        yield ok("llama.cpp", f"{name} for {kinds}, patched" if build["patched"] else f"{name} for {kinds}")


def check_omni(settings: Settings, *, needed: bool) -> Iterator[Finding]:
    from omni_pipeline.backends.omni.build import find_build
    from omni_pipeline.backends.omni.report import has_build, report_build

    if not (needed or has_build(settings)):
        return
    try:
        yield ok("llama.cpp-omni", "; ".join(f"{name}: {value}" for name, value in report_build(settings).items()))
        build = find_build(settings)
        states = patch_tree(build.root, write=False) if build.device_kind == "npu" else {}
    except OmniError as fault:
        yield Finding("error" if needed else "warning", "llama.cpp-omni", str(fault), "see docs/omni-backend.md")
        return
    if missing := [name.partition("-")[0] for name, state in states.items() if state == "missing"]:
        mend = f"run `omni-pipeline patch {build.root}`, and build it again"
        yield warning("llama.cpp-omni", f"its ggml-cann lacks patches {', '.join(missing)}", mend)


def _python(*words: str) -> str:
    return ask(sys.executable, *words, timeout_s=_PATIENCE_S)
