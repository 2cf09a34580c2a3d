"""Installs llama-cpp-python from its source package, patched and with CANN on. It needs only pip."""

from __future__ import annotations

import logging
import os
import re
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from omni_pipeline.devices.ascend.patches import patch_tree
from omni_pipeline.devices.ascend.smi import Chip, Smi
from omni_pipeline.devices.ascend.toolkit import toolkit_home
from omni_pipeline.errors import OmniError

LLAMA_CPP_PYTHON = "llama-cpp-python==0.3.38"  # as in pyproject.toml
REINSTALL = "run `omni-pipeline patch --install`"
_BACKEND = "vendor/llama.cpp/ggml/src/ggml-cann"

_log = logging.getLogger(__name__)


def build_llama(tree: Path | None, soc: str | None, wheel_folder: Path | None = None) -> None:
    """Build `tree`, or else a fresh download. Without `wheel_folder`, the finished build replaces the installed one."""
    home = toolkit_home()
    flags = [f"-DCANN_INSTALL_DIR={home}", "-DGGML_CANN=ON", f"-DSOC_TYPE={soc or _soc_of_card()}"]
    with tempfile.TemporaryDirectory() as scratch:
        tree = tree or fetch_source(Path(scratch))
        if not (tree / "llama_cpp/__init__.py").is_file():
            raise OmniError(f"{tree}: not an unpacked llama-cpp-python, so pip cannot build it")
        patch_tree(tree)
        check_headers(tree, home)
        # As scripts/llama/shorter.cmake: llama.cpp's "common" library is never loaded, and doubles the build.
        lean = Path(scratch, "lean.cmake")
        lean.write_text("set(LLAMA_BUILD_COMMON OFF)\n")
        flags += ["-DLLAVA_BUILD=OFF", f"-DCMAKE_PROJECT_llama.cpp_INCLUDE={lean}", os.environ.get("CMAKE_ARGS", "")]
        _log.info("compiling the patched llama.cpp with CANN; this takes about 5 CPU-minutes")
        words = ("wheel", "--no-deps", "--wheel-dir", wheel_folder) if wheel_folder else ("install",)
        pip("build llama-cpp-python", *words, tree.resolve(), verbose=True, CMAKE_ARGS=" ".join(flags))


def check_headers(tree: Path, home: Path) -> None:
    """Refuse a toolkit that lacks an operator's header now, and not minutes into the build."""
    sources = [path for path in (tree / _BACKEND).iterdir() if path.suffix in (".cpp", ".h")]
    code = "\n".join(path.read_text(errors="replace") for path in sources)
    wanted = set(re.findall(r'^#include [<"](aclnnop/[^>"]+)', code, re.M))
    folders = home / "include", home / "include/aclnn"  # as ggml-cann's CMake has them
    missing = sorted(name for name in wanted if not any((folder / name).exists() for folder in folders))
    if missing:
        names = missing[0] if len(missing) == 1 else f"{missing[0]} and {len(missing) - 1} more"
        advice = "install its 910B kernels (ops) package or a newer CANN, or use the torch backend"
        raise OmniError(f"CANN in {home} lacks headers that ggml-cann includes ({names}): {advice}")


def soc_name(chip: Chip) -> str:
    """As CMake takes it. CMake's own guess reads one fixed line of npu-smi's table."""
    return "Ascend" + chip.name.removeprefix("Ascend")


def fetch_source(folder: Path) -> Path:
    """Download the source package from pip's index, and unpack it in `folder`."""
    _log.info("downloading the source of %s", LLAMA_CPP_PYTHON)
    pip("download the source", "download", "--no-deps", "--no-binary=llama-cpp-python", "-d", folder, LLAMA_CPP_PYTHON)
    (archive,) = folder.glob("llama*.tar.gz")
    with tarfile.open(archive) as members:
        members.extraction_filter = getattr(tarfile, "data_filter", None)  # Python has it from 3.11.4
        members.extractall(folder)
    return folder / archive.name.removesuffix(".tar.gz")


def pip(purpose: str, *words: object, verbose: bool = False, **variables: str) -> None:
    """With `verbose` it shows a build's progress."""
    command = [sys.executable, "-m", "pip", *map(str, words), "--disable-pip-version-check"]
    command.append("--verbose" if verbose else "--quiet")
    if subprocess.run(command, env=os.environ | variables).returncode:
        raise OmniError(f"pip could not {purpose}; its own message is above")


def _soc_of_card() -> str:
    smi = Smi()
    if chips := smi.chips():
        return soc_name(chips[0])
    raise OmniError(f"the chip is unknown ({smi.failures[0]}): name it, as in --soc Ascend910B3")
