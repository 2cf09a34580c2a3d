"""Installs llama-cpp-python from its source package, patched and with CANN on. It needs only pip."""

from __future__ import annotations

import logging
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from omni_pipeline.devices.ascend.patches import patch_tree
from omni_pipeline.devices.ascend.smi import Smi
from omni_pipeline.devices.ascend.toolkit import toolkit_home
from omni_pipeline.errors import OmniError

LLAMA_CPP_PYTHON = "llama-cpp-python==0.3.38"  # as in pyproject.toml
REINSTALL = "run `omni-pipeline patch --install`"

_log = logging.getLogger(__name__)


def install_llama(tree: Path | None, soc: str | None) -> None:
    """Build `tree`, or else a fresh download. The installed copy is replaced only by a finished build."""
    flags = [f"-DCANN_INSTALL_DIR={toolkit_home()}", "-DGGML_CANN=ON", f"-DSOC_TYPE={soc or _soc_of_card()}"]
    with tempfile.TemporaryDirectory() as scratch:
        tree = tree or fetch_source(Path(scratch))
        if not (tree / "llama_cpp/__init__.py").is_file():
            raise OmniError(f"{tree}: not an unpacked llama-cpp-python, so --install cannot build it")
        patch_tree(tree)
        # As scripts/llama-only.cmake: llama.cpp's "common" library is never loaded, and doubles the build.
        lean = Path(scratch, "lean.cmake")
        lean.write_text("set(LLAMA_BUILD_COMMON OFF)\n")
        flags += ["-DLLAVA_BUILD=OFF", f"-DCMAKE_PROJECT_llama.cpp_INCLUDE={lean}", os.environ.get("CMAKE_ARGS", "")]
        _log.info("compiling the patched llama.cpp with CANN; this takes about 5 CPU-minutes")
        pip("build llama-cpp-python", "install", tree.resolve(), CMAKE_ARGS=" ".join(flags))


def fetch_source(folder: Path) -> Path:
    """Download the source package from pip's index, and unpack it in `folder`."""
    _log.info("downloading the source of %s", LLAMA_CPP_PYTHON)
    pip("download the source", "download", "--no-deps", "--no-binary=llama-cpp-python", "-d", folder, LLAMA_CPP_PYTHON)
    (archive,) = folder.glob("llama*.tar.gz")
    with tarfile.open(archive) as members:
        members.extraction_filter = getattr(tarfile, "data_filter", None)  # Python has it from 3.11.4
        members.extractall(folder)
    return folder / archive.name.removesuffix(".tar.gz")


def pip(purpose: str, *words: object, **variables: str) -> None:
    command = [sys.executable, "-m", "pip", *map(str, words), "--quiet", "--disable-pip-version-check"]
    if subprocess.run(command, env=os.environ | variables).returncode:
        raise OmniError(f"pip could not {purpose}; its own message is above")


def _soc_of_card() -> str:
    """The first chip's name, as CMake takes it. CMake's own guess reads one fixed line of npu-smi's table."""
    smi = Smi()
    if chips := smi.chips():
        return "Ascend" + chips[0].name.removeprefix("Ascend")
    raise OmniError(f"the chip is unknown ({smi.failures[0]}): name it, as in --soc Ascend910B3")
