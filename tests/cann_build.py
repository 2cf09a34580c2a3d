"""Builds ggml-cann, stock and patched, against the vendor's ACL headers and the double in cann/.

The headers carry the CANN Open Software License, so they are taken from the torch-npu wheel at test time.
"""

import hashlib
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

from helpers import unavailable

from omni_pipeline import OmniError
from omni_pipeline.devices.ascend.install import LLAMA_CPP_PYTHON, fetch_source, pip
from omni_pipeline.devices.ascend.patches import patch_folder, patch_tree

DOUBLE = Path(__file__).with_name("cann")
BACKEND = "vendor/llama.cpp/ggml/src/ggml-cann"
TORCH_NPU = "torch-npu==2.14.0"
NEWER_HEADER = "include/aclnnop/aclnn_recurrent_gated_delta_rule.h"
_HEADERS = "torch_npu/include/third_party/acl/inc/"
_TOOLS = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])


def kept(cache, name, inputs, make):
    """A folder in pytest's cache, made again when its inputs change."""
    folder, digest = cache.mkdir(name), hashlib.sha256(repr(inputs).encode()).hexdigest()
    if not (folder / digest).exists():
        shutil.rmtree(folder)
        folder.mkdir()
        make(folder)
        (folder / digest).touch()
    return folder


def downloads(cache):
    """The unpacked source package in `source`, which nobody may change, and the ACL headers in `include`."""

    def fetch(folder):
        try:
            fetch_source(folder).rename(folder / "source")
            wheel = "--only-binary=:all:", "--python-version=3.11", "--platform=manylinux_2_28_x86_64"
            pip("download torch-npu", "download", "--no-deps", *wheel, "-d", folder, TORCH_NPU)
        except OmniError:
            unavailable(f"needs {LLAMA_CPP_PYTHON} and {TORCH_NPU} from the package index")
        with zipfile.ZipFile(next(folder.glob("*.whl"))) as archive:
            archive.extractall(folder, [name for name in archive.namelist() if name.startswith(_HEADERS)])
        (folder / _HEADERS).rename(folder / "include")

    return kept(cache, "cann-downloads", (LLAMA_CPP_PYTHON, TORCH_NPU), fetch)


def builds(cache):
    """`toolkit`, the program `cases`, and for `stock` and `patched` the library and the install rules."""
    if not all(shutil.which(tool, path=_TOOLS) for tool in ("cmake", "ninja", "c++")):
        unavailable("needs cmake, ninja and a C++ compiler")
    fetched = downloads(cache)
    inputs = sorted([*DOUBLE.glob("*.cpp"), *DOUBLE.glob("*.h"), *patch_folder().iterdir(), Path(__file__)])

    def build(folder):
        source, work = shutil.copytree(fetched / "source", folder / "source"), folder / "work"
        toolkit = lay_out_toolkit(folder / "toolkit", fetched / "include", source / BACKEND)
        flags = [f"-DCANN_INSTALL_DIR={toolkit}", "-DGGML_CANN=ON", "-DSOC_TYPE=Ascend910B3", "-DLLAVA_BUILD=OFF"]
        run("cmake", "-GNinja", "-S", source, "-B", work, "-DCMAKE_BUILD_TYPE=None", "-DGGML_CCACHE=OFF", *flags)
        for name in ("stock", "patched"):
            if name == "patched":
                patch_tree(source)
                (toolkit / NEWER_HEADER).unlink()  # as in an older CANN
            run("cmake", "--build", work, "--target", "ggml-cann")
            shutil.copytree(work / "bin", folder / name)
            shutil.copy(work / "cmake_install.cmake", folder / name)
        headers, libraries = source / "vendor/llama.cpp/ggml/include", ["-lggml-cann", "-lggml-base", "-pthread"]
        paths = f"-I{headers}", f"-L{work}/bin", f"-Wl,-rpath-link,{toolkit}/lib64"
        run("c++", "-std=c++17", DOUBLE / "cases.cpp", "-o", folder / "cases", *paths, *libraries)
        for scratch in (source, work):
            shutil.rmtree(scratch)

    return kept(cache, "cann-builds", [LLAMA_CPP_PYTHON, *(path.read_bytes() for path in inputs)], build)


def lay_out_toolkit(toolkit, headers, backend):
    include = shutil.copytree(headers, toolkit / "include")
    code = "".join(
        path.read_text() for path in [*backend.glob("*.cpp"), *backend.glob("*.h"), *patch_folder().iterdir()]
    )
    base = (DOUBLE / "aclnn_base.h").read_text()
    used = re.findall(
        r"CALL_ACLNN_OP\(\s*ctx,\s*(\w+)|CALL_OP_UNARY(?:_GATED)?\((\w+)|aclnn(\w+)GetWorkspaceSize\(", code
    )
    idle = set(map("".join, used)) - {
        "OP_NAME",
        "RotaryPositionEmbedding",
        *re.findall(r"^OPERATOR\((\w+)", base, re.M),
    }
    for folder in (include / "aclnn", include / "aclnnop", toolkit / "lib64"):
        folder.mkdir()
    (include / "aclnn/aclnn_base.h").write_text(base + "".join(f"IDLE_OPERATOR({name})\n" for name in sorted(idle)))
    for name in re.findall(r"#include <(aclnnop/.*)>", code):
        (include / name).write_text("#include <aclnn/aclnn_base.h>\n")
    sources = DOUBLE / "runtime.cpp", DOUBLE / "operators.cpp"
    run(
        "c++", "-std=c++17", "-O1", "-shared", "-fPIC", f"-I{include}", *sources, "-o", toolkit / "lib64/libascendcl.so"
    )
    for name in ("nnopbase", "opapi", "acl_op_compiler"):
        run("c++", "-shared", "-x", "c++", os.devnull, "-o", toolkit / f"lib64/lib{name}.so")
    (toolkit / "ascend_toolkit_install.info").write_text("package_name=Ascend-cann-toolkit\nversion=9.1.0\n")
    return toolkit


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PATH": _TOOLS})
    assert done.returncode == 0, (done.stdout + done.stderr)[-4000:]
