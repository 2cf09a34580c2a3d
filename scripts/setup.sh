#!/usr/bin/env bash
# Creates .venv with omni_pipeline and its development tools. docs/install.md has the variables.
set -euo pipefail
cd "$(dirname "$0")/.."

python=${PYTHON:-python3}
fail() { echo "error: $1" >&2; exit 1; }
"$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' || fail "Python 3.11 or newer is needed; name one with PYTHON="
command -v "${CXX:-c++}" >/dev/null || fail "a C++ compiler is needed to build llama.cpp (Debian: apt install build-essential)"

[ -x .venv/bin/python ] || "$python" -m venv .venv
install() { .venv/bin/python -m pip install --quiet --disable-pip-version-check "$@"; }
have() { .venv/bin/python -c "import importlib.util, sys; sys.exit(not importlib.util.find_spec('$1'))"; }

# torch-npu dictates torch's version, and refuses a CUDA build of it.
install_for_npu() {
    local torch_npu torch
    torch_npu=${TORCH_NPU:-$(.venv/bin/python -m omni_pipeline.devices.ascend.toolkit)}
    torch=${torch_npu%%.post*}
    echo "Installing torch-npu $torch_npu, on a CPU build of torch $torch."
    install "torch==$torch+cpu" 2>/dev/null ||
        install --retries 1 "torch==$torch" --index-url https://download.pytorch.org/whl/cpu ||
        install "torch==$torch"
    TORCH_DEVICE_BACKEND_AUTOLOAD=0 .venv/bin/python -W ignore -c 'import sys, torch; sys.exit(bool(torch.version.cuda))' ||
        fail "only a CUDA build of torch $torch could be reached: put the CPU build in .venv, or name an older TORCH_NPU"
    install "torch-npu==$torch_npu" attrs decorator psutil scipy  # CANN's own Python parts import the last four
    .venv/bin/python -m omni_pipeline patch --install ${SOC_TYPE:+--soc "$SOC_TYPE"}
}

if [ -z "${ACCELERATOR:-}" ]; then
    ACCELERATOR=cpu
    if nvidia-smi --list-gpus 2>/dev/null | grep -q '^GPU'; then ACCELERATOR=cuda; fi
    if npu-smi info >/dev/null 2>&1; then ACCELERATOR=npu; fi
fi
# CMAKE_ARGS is split at spaces, which the checkout's own path may have.
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cp scripts/llama-only.cmake "$scratch"
cmake_args="-DLLAVA_BUILD=OFF -DCMAKE_PROJECT_llama.cpp_INCLUDE=$scratch/llama-only.cmake"
pip_args=()
case $ACCELERATOR in
    cpu) ;;
    npu) install_for_npu ;;
    cuda)
        command -v nvcc >/dev/null || fail "a GPU is here but nvcc is not: install the CUDA toolkit, or set ACCELERATOR=cpu"
        cmake_args+=" -DGGML_CUDA=ON"
        # pip's cache does not know the CMake flags, and would hand back a CPU build.
        pip_args=(--no-cache-dir)
        ;;
    *) fail "ACCELERATOR should be cpu, cuda or npu, not $ACCELERATOR" ;;
esac

if ! have torch && [ "$ACCELERATOR" != cuda ] && [ "$(uname -s)" = Linux ]; then
    echo "Installing a CPU build of torch; the default one brings 3 GB of CUDA."
    install "torch==2.13.0+cpu" 2>/dev/null ||
        install --retries 1 torch --index-url https://download.pytorch.org/whl/cpu ||
        echo "warning: no CPU build of torch could be reached, so the default one follows" >&2
fi

echo "Installing omni_pipeline for $ACCELERATOR. Compiling llama.cpp takes about 5 CPU-minutes the first time."
CMAKE_ARGS="$cmake_args ${CMAKE_ARGS:-}" install "${pip_args[@]}" --editable ".[dev]"
