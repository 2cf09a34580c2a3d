"""The user's llama.cpp-omni tree and its build: finding and checking them, and compiling the shim against them."""

from __future__ import annotations

import hashlib
import logging
import os
import re
import shlex
import shutil
import subprocess
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from omni_pipeline.errors import OmniError
from omni_pipeline.settings import Settings
from omni_pipeline.weights.cache import derived

REVISION = "branch bench/huawei at 028fb52"
GGML_VERSION = "0.13.1"
DEFAULT_ROOT = Path(__file__).parents[3] / "third_party/llama.cpp-omni"
SHIM = Path(__file__).with_name("shim")

_FORMAT_VERSION = 1
_INCLUDES = ("include", "ggml/include", "tools/omni", "tools/omni/token2wav")
_LIBRARIES = ("omni", "llama", "ggml", "ggml-base", "ggml-cpu")
# Users patch their trees, and many have no git history. So a revision is known by what the shim depends on.
_MARKS = {
    "tools/omni/vision.h": {"vision encoder": r"\bvision_image_encode\b"},
    "tools/omni/audition.h": {"streaming audio encoder": r"\baudition_whisper_clear_kv_cache\b"},
    "ggml/CMakeLists.txt": {
        f"ggml {GGML_VERSION}": r"MAJOR {}\).*\s.*MINOR {}\).*\s.*PATCH {}\)".format(*GGML_VERSION.split("."))
    },
    "tools/omni/token2wav/token2wav-impl.h": {"flow runner": r"\binit_from_host_caches\b"},
    "tools/omni/token2wav/token2wav-impl.cpp": {
        "Token2Wav on CANN": r"\bggml_backend_cann_init\b",
        "flow session that starts with its context": r"::streamSession\s*\{\s*ggml_context\s*\*",
        "named noise input": r"fm_cfm_noise_chunk",
    },
}

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Build:
    root: Path
    libraries: Path  # the folder that holds libomni.so

    @property
    def device_kind(self) -> str:
        """What it was built for, from its files alone: loading a CANN build already starts the runtime."""
        if (self.libraries / "libggml-cann.so").exists():
            return "npu"
        return "cuda" if (self.libraries / "libggml-cuda.so").exists() else "cpu"

    def shim(self) -> Path:
        """The compiled shim. It is compiled again when it, a header or a library has changed."""
        required = {self.libraries / f"lib{name}.so" for name in _LIBRARIES}
        linked = sorted(required.union(self.libraries.glob("libggml*.so")))
        headers = sorted(path for folder in _INCLUDES for path in (self.root / folder).glob("*.h"))
        digest = hashlib.sha256()
        for path in (*sorted(SHIM.iterdir()), *headers):
            digest.update(path.read_bytes())
        for path in linked:
            digest.update(bytes(path.resolve()) + b"%d" % path.stat().st_mtime_ns)
        name = f"shim-{digest.hexdigest()[:16]}.so"
        return derived(self.libraries / "libomni.so", name, _FORMAT_VERSION, partial(self._compile, linked))

    def _compile(self, linked: list[Path], output: Path) -> None:
        command = [*_compiler(), "-std=c++17", "-O1", "-shared", "-fPIC", "-w", "-o", str(output)]
        command += ["-fno-access-control"]  # for the flow's session; see token2wav.cpp
        command += [f"-I{self.root / folder}" for folder in _INCLUDES] + sorted(map(str, SHIM.glob("*.cpp")))
        # An RPATH, unlike a RUNPATH, wins over another llama.cpp on LD_LIBRARY_PATH.
        command += ["-Wl,--no-undefined,--no-as-needed,--disable-new-dtags", "-Xlinker", f"-rpath={self.libraries}"]
        command += map(str, linked)
        _log.debug("%s", shlex.join(command))
        done = subprocess.run(command, capture_output=True, errors="replace", env=os.environ | {"LC_ALL": "C"})
        if done.returncode:
            _log.debug("%s", done.stderr)
            cause = re.search(r"(error:|undefined reference|file format|file too short).*", done.stderr)
            raise OmniError(
                f"{command[0]} cannot build the shim against {self.root} ({cause[0] if cause else 'it failed'}): "
                f"the tree and its build must both be {REVISION}; -v shows the compiler's output"
            )


def tree_root(settings: Settings) -> Path:
    return (settings.omni_root or DEFAULT_ROOT).absolute()


def holds_tree(root: Path) -> bool:
    return (root / "tools/omni/omni.h").is_file()


def find_build(settings: Settings) -> Build:
    root = tree_root(settings)
    if not holds_tree(root):
        problem = "it has no tools/omni/omni.h" if root.is_dir() else "there is no such folder"
        raise OmniError(f"{root} is not a llama.cpp-omni tree: {problem}; name yours with --omni-root")
    _check_revision(root)
    return Build(root, _find_libraries((settings.omni_build or root / "build").absolute()))


def _check_revision(root: Path) -> None:
    for name, marks in _MARKS.items():
        text = (root / name).read_text(errors="replace") if (root / name).is_file() else ""
        for what, pattern in marks.items():
            if not re.search(pattern, text):
                raise OmniError(f"{root} is another revision of llama.cpp-omni ({name} has no {what}): use {REVISION}")


def _find_libraries(build: Path) -> Path:
    for folder in (build / "bin", build / "lib", build / "lib64", build):
        if (folder / "libomni.so").exists():
            if missing := [name for name in _LIBRARIES if not (folder / f"lib{name}.so").exists()]:
                raise OmniError(f"{folder} lacks lib{missing[0]}.so: build the tree again, with shared libraries")
            return folder
    if any((build / folder / "libomni.a").exists() for folder in ("tools/omni", "lib", "lib64", ".")):
        raise OmniError(f"{build} is a static build: configure it with -DBUILD_SHARED_LIBS=ON and build it again")
    raise OmniError(f"{build} holds no libomni.so: build the tree, or name its build folder with --omni-build")


def _compiler() -> list[str]:
    if chosen := shlex.split(os.environ.get("CXX", "")):
        if shutil.which(chosen[0]):
            return chosen
        problem = f"CXX names {chosen[0]}, which was not found"
    else:
        for name in ("c++", "g++", "clang++"):
            if shutil.which(name):
                return [name]
        problem = "none of c++, g++ and clang++ is on PATH"
    raise OmniError(f"the omni backend needs a C++ compiler once, for its shim: {problem}")
