#!/usr/bin/env bash
# Creates .venv with what omni_pipeline needs to run. docs/install.md has the variables.
#   setup.sh --lite   also downloads lite's models while llama.cpp compiles
#   setup.sh --dev    only adds the tools for tests and lint, to a finished .venv
# With BACKEND=torch it leaves llama.cpp out, and so compiles nothing.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/steps.sh

mode=${1:-}
case $mode in
    "" | --lite | --dev) ;;
    *) fail "setup.sh takes --lite or --dev, not $mode" ;;
esac

pip() { .venv/bin/python -m pip --disable-pip-version-check "$@"; }

# Byte-compiling every module takes longer than unpacking it, and most are never imported.
# Python compiles the others at their first import, and must be allowed to keep the result.
install() { pip install --no-compile "$@"; }
unset PYTHONDONTWRITEBYTECODE

installed_version() {
    .venv/bin/python -c 'import importlib.metadata, sys; print(importlib.metadata.version(sys.argv[1]))' "$1" 2>/dev/null
}

# The requirements in pyproject.toml, a line each: those of the named extra, or else the project's own.
requirements() {
    .venv/bin/python - "$@" <<'PYTHON'
import sys, tomllib
with open("pyproject.toml", "rb") as file:
    project = tomllib.load(file)["project"]
print(*project["optional-dependencies"][sys.argv[1]] if sys.argv[1:] else project["dependencies"], sep="\n")
PYTHON
}

prepare_venv() {
    local python=${PYTHON:-python3} record
    # pip writes INSTALLER last. A package without it was cut short, yet pip would take it for installed.
    for record in .venv/lib/*/site-packages/*.dist-info; do
        [ -e "$record/INSTALLER" ] || rm -rf "$record"
    done
    if installed_version pip >/dev/null; then return; fi
    "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null ||
        fail "Python 3.11 or newer is needed; name one with PYTHON="
    "$python" -m venv .venv >/dev/null || fail "$python could not create .venv (Debian: apt install python3-venv)"
}

choose_accelerator() {
    if [ -z "${ACCELERATOR:-}" ]; then
        ACCELERATOR=cpu
        if nvidia-smi --list-gpus 2>/dev/null | grep -q '^GPU'; then ACCELERATOR=cuda; fi
        if npu-smi info >/dev/null 2>&1; then ACCELERATOR=npu; fi
    fi
    case $ACCELERATOR in
        cpu | cuda | npu) ;;
        *) fail "ACCELERATOR should be cpu, cuda or npu, not $ACCELERATOR" ;;
    esac
}

with_llama() { [ "${BACKEND:-builtin}" != torch ]; }

require_compilers() {
    local other_way="or use BACKEND=torch, which needs none"
    command -v "${CXX:-c++}" >/dev/null ||
        fail "a C++ compiler is needed to build llama.cpp (Debian: apt install build-essential); $other_way"
    if [ "$ACCELERATOR" = cuda ]; then
        command -v nvcc >/dev/null ||
            fail "a GPU is here but nvcc is not: install the CUDA toolkit, set ACCELERATOR=cpu, $other_way"
    fi
}

# torch-npu dictates torch's version, and refuses a CUDA build of it.
install_for_npu() {
    local torch_npu torch
    torch_npu=${TORCH_NPU:-$(.venv/bin/python -m omni_pipeline.devices.ascend.toolkit)}
    torch=${torch_npu%%.post*}
    echo "Installing torch-npu $torch_npu, on a CPU build of torch $torch."
    start_step torch install_torch_for_npu "$torch"
    finish_steps
    TORCH_DEVICE_BACKEND_AUTOLOAD=0 .venv/bin/python -W ignore -c 'import sys, torch; sys.exit(bool(torch.version.cuda))' ||
        fail "only a CUDA build of torch $torch could be reached: put the CPU build in .venv, or name an older TORCH_NPU"
    start_step torch-npu install "torch-npu==$torch_npu" attrs decorator psutil scipy  # CANN imports the last four
    finish_steps
    if with_llama; then .venv/bin/python -m omni_pipeline patch --install ${SOC_TYPE:+--soc "$SOC_TYPE"}; fi
}

install_torch_for_npu() {
    install_cpu_torch "$1" "torch==$1" || install "torch==$1"
}

# install_cpu_torch VERSION REQUIREMENT: that version from pip's own index, or else the requirement from PyTorch's.
# Their errors are left out of the log, where they would hide the cause of a later failure.
install_cpu_torch() {
    install "torch==$1+cpu" 2>/dev/null ||
        install --retries 1 "$2" --index-url https://download.pytorch.org/whl/cpu 2>/dev/null
}

build_llama() {
    local flags="-DLLAVA_BUILD=OFF -DCMAKE_PROJECT_llama.cpp_INCLUDE=$scratch/llama-only.cmake"
    local options=(--verbose --no-deps --wheel-dir "$scratch")
    # CMAKE_ARGS is split at spaces, which the checkout's own path may have.
    cp scripts/llama-only.cmake "$scratch"
    if [ "$ACCELERATOR" = cuda ]; then flags+=" -DGGML_CUDA=ON"; fi
    # pip's cache does not know the CMake flags, and would hand back a plain CPU build.
    if [ "$ACCELERATOR" = cuda ] || [ -n "${CMAKE_ARGS:-}" ]; then options+=(--no-cache-dir); fi
    CMAKE_ARGS="$flags ${CMAKE_ARGS:-}" pip wheel "${options[@]}" "$llama"
}

# Everything but llama-cpp-python, which pip would start to compile a second time.
install_packages() {
    if [ "$ACCELERATOR" = cpu ] && [ "$(uname -s)" = Linux ] && ! installed_version torch; then
        install_cpu_torch 2.13.0 torch ||
            echo "warning: no CPU build of torch could be reached, so the default one follows, with 3 GB of CUDA" >&3
    fi
    requirements | grep -vxF "$llama" >"$scratch/requirements.txt"
    install --requirement "$scratch/requirements.txt"
    install --no-deps --editable .
    if [ "$mode" = --lite ]; then
        # The run fetches whatever is still missing, and says why if it cannot.
        .venv/bin/python -m omni_pipeline download --lite || true
    fi
    # The largest libraries' first import, so that no command has to wait for it.
    TORCH_DEVICE_BACKEND_AUTOLOAD=0 .venv/bin/python -c 'import av, fastapi, gguf, onnx, torch, uvicorn'
}

install_product() {
    choose_accelerator
    if with_llama; then require_compilers; fi
    prepare_venv
    llama=$(requirements | grep '^llama-cpp-python==')
    if [ "$ACCELERATOR" = npu ]; then install_for_npu; fi

    echo "Installing omni_pipeline for $ACCELERATOR. The logs are in $logs."
    if with_llama && [ "$(installed_version llama-cpp-python)" != "${llama#*==}" ]; then
        echo "Compiling llama.cpp takes about 5 CPU-minutes the first time."
        start_step llama.cpp build_llama
    fi
    start_step packages install_packages
    finish_steps
    if with_llama; then install_llama; fi
}

install_llama() {
    # By its path, since an index may offer another build of the same version.
    for wheel in "$scratch"/llama_cpp_python-*.whl; do
        if [ -e "$wheel" ]; then llama=$wheel; fi
    done
    start_step llama-cpp-python install "$llama"
    finish_steps
}

install_dev_tools() {
    prepare_venv
    echo "Installing the tools for tests and lint."
    requirements dev >"$scratch/requirements.txt"
    start_step dev-tools install --requirement "$scratch/requirements.txt"
    finish_steps
}

interrupt() {
    trap '' INT TERM HUP  # make passes a signal on, so it may come twice
    clear_progress || true
    echo "interrupted; run the command again to continue" >&2
    exit 130
}

clean_up() {
    trap '' INT TERM HUP
    stop_steps
    rm -rf "$scratch"
}

scratch=$(mktemp -d)
export TMPDIR=$scratch  # a pip that is stopped leaves its build folders behind
trap clean_up EXIT
trap interrupt INT TERM HUP
exec 3>&2  # how a step reaches the terminal

if [ "$mode" = --dev ]; then install_dev_tools; else install_product; fi
