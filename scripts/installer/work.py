"""Carries a plan out. Packages and models download while llama.cpp compiles."""

from __future__ import annotations

import json
import shutil
from pathlib import Path

from omni_pipeline.devices.ascend.install import LLAMA_CPP_PYTHON
from scripts.installer.llama_build import BUILD_CHANGES, LlamaBuild
from scripts.installer.plan import Plan
from scripts.installer.steps import Command, run_steps
from scripts.installer.venv import LLAMA_RECORD, LOGS, PIP, PYTHON, requirements

# Byte-compiling every module takes longer than unpacking it, and most are never imported.
_INSTALL = (*PIP, "install", "--no-compile")
_UNINSTALL = (*PIP, "uninstall", "--yes")
_OURS = (PYTHON, "-m", "omni_pipeline")
_CANN_IMPORTS = ("attrs", "decorator", "psutil", "scipy")


def carry_out(plan: Plan, scratch: Path, *, lite: bool) -> None:
    LOGS.mkdir(exist_ok=True)
    (LOGS / "plan.log").write_text(f"{plan}\n")
    packages = _packages(plan, lite=lite)
    if plan.llama is None or plan.keeps_llama:
        run_steps({"packages": packages})
        return
    run_steps({"llama.cpp": [_compile(plan.llama, scratch)], "packages": packages})

    (wheel,) = scratch.glob("llama_cpp_python-*.whl")
    commands = [Command([*_INSTALL, str(wheel)])]  # by its path, since an index may offer another build
    if "llama-cpp-python" in plan.contents.versions:  # pip would take it for the same
        commands.insert(0, Command([*_UNINSTALL, "llama-cpp-python"]))
    LLAMA_RECORD.unlink(missing_ok=True)
    run_steps({"llama-cpp-python": commands})
    LLAMA_RECORD.write_text(json.dumps({"version": "1", "mark": plan.llama.mark}))


def install_dev_tools() -> None:
    run_steps({"dev-tools": [Command([*_INSTALL, *requirements("dev")])]})


def _packages(plan: Plan, *, lite: bool) -> list[Command]:
    """Everything but llama-cpp-python, which pip would start to compile a second time."""
    torch = f"torch==={plan.torch.version}"  # with two signs, 2.10.0 would match 2.10.0+cu128
    commands = []
    if not plan.keeps_torch:
        # The libraries of two CUDA generations share folders, so the old ones go with their torch.
        prefixes = ("torch-npu", "nvidia-", "cuda-", "triton")
        if stale := [name for name in plan.contents.versions if name == "torch" or name.startswith(prefixes)]:
            commands.append(Command([*_UNINSTALL, *sorted(stale)]))
        if plan.torch.page:  # only torch itself comes from there
            words = [*_INSTALL, "--no-deps", "--no-index", "--find-links", plan.torch.page, torch]
            commands.append(Command(words, advice="set TORCH_INDEX to a mirror or to off"))
    wanted = [torch, *(each for each in requirements() if each != LLAMA_CPP_PYTHON)]
    if plan.torch_npu:
        wanted += [f"torch-npu=={plan.torch_npu}", *_CANN_IMPORTS]
    commands.append(Command([*_INSTALL, *wanted]))
    commands.append(Command([*_INSTALL, "--no-deps", "--editable", "."]))
    if lite:  # the run fetches whatever is still missing, and says why if it cannot
        commands.append(Command([*_OURS, "download", "--lite"], may_fail=True))
    # The largest libraries' first import, so that no command has to wait for it.
    first_import = [PYTHON, "-c", "import av, fastapi, gguf, onnx, torch, uvicorn"]
    commands.append(Command(first_import, {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}))
    return commands


def _compile(build: LlamaBuild, scratch: Path) -> Command:
    """The command that leaves the wheel in `scratch`."""
    if build.soc:
        words = [*_OURS, "patch", "--wheel", str(scratch), "--soc", build.soc]
        return Command(words, {"CMAKE_ARGS": " ".join(build.flags)})
    # CMAKE_ARGS is split at spaces, which the checkout's own path may have.
    changes = shutil.copytree(BUILD_CHANGES, scratch / "changes")
    flags = ["-DLLAVA_BUILD=OFF", f"-DCMAKE_PROJECT_llama.cpp_INCLUDE={changes}/project.cmake", *build.flags]
    # pip's cache knows nothing of the flags or the changes, and could hand back a plain build.
    words = [*PIP, "wheel", "--verbose", "--no-deps", "--no-cache-dir", "--wheel-dir", str(scratch), LLAMA_CPP_PYTHON]
    return Command(words, {"CMAKE_ARGS": " ".join(flags)})
