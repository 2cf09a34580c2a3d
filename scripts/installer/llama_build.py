"""How llama-cpp-python is compiled for an accelerator, and whether this host can do it."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from pathlib import Path

from omni_pipeline.devices.ascend.install import LLAMA_CPP_PYTHON
from omni_pipeline.devices.ascend.patches import patch_folder
from omni_pipeline.devices.nvidia import Gpus
from omni_pipeline.errors import OmniError
from scripts.installer.host import Host
from scripts.installer.wishes import Wishes

BUILD_CHANGES = Path(__file__).parents[1] / "llama"
_OTHER_WAY = "or use BACKEND=torch, which compiles nothing"
_FEW_MINUTES = "that takes about 5 CPU-minutes"


@dataclass(frozen=True)
class LlamaBuild:
    target: str  # in words
    cost: str
    flags: tuple[str, ...]  # for CMake, beyond those of every build
    soc: str | None = None  # for the patched build with CANN
    made_from: str = ""  # whatever else calls for a new build when it changes

    @property
    def mark(self) -> str:
        """Tells this build from any other."""
        return hashlib.sha256(repr((LLAMA_CPP_PYTHON, self.flags, self.soc, self.made_from)).encode()).hexdigest()


def plan_llama(accelerator: str, host: Host, wishes: Wishes) -> LlamaBuild:
    if not host.has_compiler:
        raise OmniError(f"llama.cpp needs a C++ compiler: install one (Debian: build-essential), {_OTHER_WAY}")
    flags = tuple(wishes.cmake_args.split())
    if accelerator == "npu":
        return _with_cann(host, wishes.soc_type or host.soc, flags)
    if accelerator == "cuda":
        return _with_cuda(host, flags)
    return LlamaBuild("for the CPU", _FEW_MINUTES, flags, made_from=_changes())


def _changes() -> str:
    files = [path for pattern in ("*.cmake", "*.cpp", "*.h") for path in BUILD_CHANGES.glob(pattern)]
    return "".join(path.read_text(encoding="utf-8") for path in sorted(files))


def _with_cann(host: Host, soc: str | None, flags: tuple[str, ...]) -> LlamaBuild:
    if host.cann is None:
        raise OmniError(host.why_no_cann)
    if not soc:
        raise OmniError("the chip is unknown, since npu-smi lists none: name it, as in SOC_TYPE=Ascend910B3")
    patches = "".join(path.read_text(encoding="utf-8") for path in sorted(patch_folder().glob("*.patch")))
    return LlamaBuild(f"with CANN and the patches, for {soc}", _FEW_MINUTES, flags, soc, f"{host.cann} {patches}")


def _with_cuda(host: Host, flags: tuple[str, ...]) -> LlamaBuild:
    if host.nvcc is None:
        raise OmniError(f"llama.cpp needs nvcc for a GPU: put the CUDA toolkit's bin on PATH, {_OTHER_WAY}")
    release = f"{host.nvcc[0]}.{host.nvcc[1]}"
    if host.gpus and (needed := _nvcc_needed(host.gpus, host.nvcc)):
        raise OmniError(f"nvcc {release} cannot build for {host.gpus}: install CUDA {needed}, {_OTHER_WAY}")
    # With a card in sight, llama.cpp's CMake compiles the kernels for that card alone.
    cost = "its CUDA kernels take many times the 5 CPU-minutes of the rest, and BACKEND=torch needs none of it"
    cards = host.gpus.capabilities if host.gpus else ()
    made_from = f"{release} {cards} {_changes()}"
    return LlamaBuild(f"with CUDA {release}", cost, ("-DGGML_CUDA=ON", *flags), made_from=made_from)


def _nvcc_needed(gpus: Gpus, nvcc: tuple[int, int]) -> str | None:
    """The toolkit to install, if the one at hand cannot serve the driver or one of the cards."""
    cards = gpus.capabilities
    if nvcc[0] > gpus.cuda:
        return str(gpus.cuda)
    if nvcc >= (13, 0) and any(card < (7, 5) for card in cards):
        return "12"
    for first_card, first_nvcc in (((10, 0), (12, 8)), ((8, 9), (11, 8))):
        if nvcc < first_nvcc and any(card >= first_card for card in cards):
            return f"{first_nvcc[0]}.{first_nvcc[1]} or later"
    return None
