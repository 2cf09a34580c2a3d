"""The Makefile and set-up, in a checkout whose pip only records what it is asked."""

import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from scripts.installer.steps import state_in

pytest_plugins = ["fake_tools"]

ROOT = Path(__file__).parent.parent
SITE = ".venv/lib/python3/site-packages"
# `-m` is pip or one of our commands. The file `behaviour` may make it fail or wait.
PYTHON = f"""#!/bin/bash
[[ $2 == "import av"* ]] && exit
[[ $1 == -m && $2 != scripts.installer ]] || PYTHONPATH={SITE} exec "{sys.executable}" -S "$@"
words="${{*:2}}"
words=${{words/ --disable-pip-version-check/}}
echo "$words $CMAKE_ARGS" >>calls
source ./behaviour
case $words in
    *"index versions torch-npu"*) echo "Available versions: 2.12.0.post2, 2.12.0, 2.10.0.post4" ;;
    *"index versions"*/cpu/torch/) echo "Available versions: 2.13.0+cpu, 2.12.0+cpu" ;;
    *"index versions"*--find-links*) exit 1 ;;
    *"index versions"*) echo "Available versions: 2.13.0, 2.12.0, 2.10.0" ;;
    "pip wheel"* | *"patch --wheel"*) touch "$TMPDIR/llama_cpp_python-0-py3-none-any.whl" ;;
esac
"""
NVIDIA_SMI = """#!/bin/sh
case $1 in *compute_cap) echo 8.0 ;; *) echo "NVIDIA A100-SXM4-80GB, 550.54.15" ;; esac
"""
SLOW_COMPILER = 'if [[ $words == "pip wheel"* ]]; then sleep 600 & echo $! >pid; mv pid compiler; wait; fi\n'


class Checkout:
    def __init__(self, folder):
        self.folder = folder / "a checkout"
        self.temporary = folder / "temporary"
        self.temporary.mkdir()
        shutil.copytree(ROOT / "scripts", self.folder / "scripts")
        (self.folder / "omni_pipeline").symlink_to(ROOT / "omni_pipeline")
        for name in ("Makefile", "pyproject.toml"):
            shutil.copy(ROOT / name, self.folder)
        python = self.folder / ".venv/bin/python"
        python.parent.mkdir(parents=True)
        python.write_text(PYTHON)
        python.chmod(0o755)
        self.add_package("pip", "24.0")
        self.behave("")

    def add_package(self, name, version):
        record = self.folder / SITE / f"{name.replace('-', '_')}-{version}.dist-info"
        record.mkdir(parents=True)
        (record / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
        (record / "INSTALLER").write_text("pip\n")
        return record

    def behave(self, script):
        (self.folder / "behaviour").write_text(script)

    def start(self, *words, accelerator="cpu", stdout=subprocess.PIPE):
        (self.folder / "calls").write_text("")
        variables = {"PATH": os.environ["PATH"], "TMPDIR": str(self.temporary), "CXX": "true"}
        if accelerator:
            variables["ACCELERATOR"] = accelerator
        return subprocess.Popen(
            ["make", *words],
            cwd=self.folder,
            env=variables,
            stdout=stdout,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
            # A suite that runs in the background has SIGINT ignored, and under nohup SIGHUP.
            preexec_fn=lambda: [signal.signal(number, signal.SIG_DFL) for number in (signal.SIGINT, signal.SIGHUP)],
        )

    def make(self, *words, **options):
        """What pip and our commands were asked, a line each. What make printed is then in `printed`."""
        process = self.start(*words, **options)
        self.printed, errors = process.communicate()
        assert process.returncode == 0, errors
        return (self.folder / "calls").read_text()

    def refusal(self, *words):
        process = self.start(*words)
        _, errors = process.communicate()
        assert process.returncode != 0
        (line,) = [line for line in errors.splitlines() if not line.startswith("make:")]
        return line

    def compiler(self):
        while not (self.folder / "compiler").exists():
            time.sleep(0.02)
        return int((self.folder / "compiler").read_text())


@pytest.fixture
def checkout(tmp_path):
    return Checkout(tmp_path)


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_the_tools_for_tests_are_installed_only_when_tests_run(checkout):
    tools = ("ray[serve]", "playwright", "transformers", "mypy")
    calls = checkout.make("run")
    assert "onnxruntime" in calls
    assert not any(tool in calls for tool in tools)
    assert calls.splitlines()[-1].startswith("omni_pipeline.duplex")

    calls = checkout.make("test")
    assert all(tool in calls for tool in tools)
    assert "pip wheel" not in calls
    assert calls.splitlines()[-1].strip() == "pytest -m not slow -n 2 --dist loadfile"
    assert checkout.make("test-all").strip() == "pytest"


def test_lite_is_downloaded_while_llama_compiles_and_a_failed_download_is_left_to_the_run(checkout):
    checkout.behave("""case $words in
        "pip wheel"*) until [ -e downloaded ]; do sleep 0.02; done ;;
        *"download --lite"*) touch downloaded; exit 1 ;;
    esac""")
    *_, install, run = checkout.make("run", "ARGS=--mic").splitlines()
    assert install.strip().endswith(".whl")
    assert "--mic" in run


@pytest.mark.parametrize("words", [("setup",), ("run", "ARGS=-m models/mine"), ("run", "ARGS=--config=910b.toml")])
def test_lite_is_not_downloaded_for_another_model(checkout, words):
    assert "download --lite" not in checkout.make(*words)


def test_a_failed_step_is_one_line_stops_the_compiler_and_a_second_try_finishes(checkout):
    no_wheel = """if [[ $words == *onnxruntime* ]]; then
        until [ -e compiler ]; do sleep 0.02; done
        echo "ERROR: No matching distribution found for av"; exit 1
    fi"""
    checkout.behave(SLOW_COMPILER + no_wheel)
    assert checkout.refusal("setup") == (
        "error: could not install packages (No matching distribution found for av); "
        "see .venv/logs/packages.log, then run the command again"
    )
    assert not is_running(checkout.compiler())

    checkout.behave("")
    assert ".whl" in checkout.make("setup")


def test_a_failed_build_gives_the_compilers_reason(checkout):
    checkout.behave("""if [[ $words == "pip wheel"* ]]; then
        echo "  [1/9] cc -Werror=implicit-int ggml.c"
        echo "  c++: fatal error: Killed signal terminated program cc1plus"
        echo "  error: subprocess-exited-with-error"; exit 1
    fi""")
    assert "llama.cpp (Killed signal terminated program cc1plus)" in checkout.refusal("setup")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_an_interruption_leaves_no_compiler_and_no_files(checkout, number):
    checkout.behave(SLOW_COMPILER)
    process = checkout.start("run")
    compiler = checkout.compiler()
    os.killpg(process.pid, number)
    assert "interrupted" in process.communicate()[1]
    assert not is_running(compiler)
    assert not list(checkout.temporary.iterdir())
    assert not (checkout.folder / ".venv/.ready").exists()


def line_with(part, calls):
    (line,) = [line for line in calls.splitlines() if part in line]
    return line


def test_what_is_installed_is_kept_and_what_was_cut_short_is_installed_again(checkout):
    checkout.make("setup")
    checkout.add_package("llama-cpp-python", "0.3.38")
    torch = checkout.add_package("torch", "2.13.0+cpu")
    calls = checkout.make("setup")
    assert not any(word in calls for word in ("pip wheel", "index versions", "uninstall", "--find-links"))

    (torch / "INSTALLER").unlink()
    set_aside = checkout.folder / SITE / "~orch"
    set_aside.mkdir()
    assert "torch===2.13.0+cpu" in line_with("install --no-compile --no-deps --no-index", checkout.make("setup"))
    assert not set_aside.exists()


def test_a_second_try_heals_a_torch_and_a_llama_that_do_not_suit_the_card(checkout, fake_tool):
    checkout.make("setup")
    for name, version in {"llama-cpp-python": "0.3.38", "torch": "2.13.0", "nvidia-cudnn-cu13": "9.0"}.items():
        checkout.add_package(name, version)
    fake_tool("nvidia-smi", NVIDIA_SMI)
    fake_tool("nvcc", "#!/bin/sh\necho 'Cuda compilation tools, release 12.4, V12.4.131'")
    checkout.behave(
        'if [[ $words == *"index versions"*/cu126/* ]]; then echo "Available versions: 2.13.0+cu126"; exit; fi'
    )
    checkout.make("plan", accelerator=None)
    assert "ACCELERATOR=cpu is kept" in checkout.printed

    calls = checkout.make("setup", "ACCELERATOR=")
    assert "driver 550.54.15 (CUDA 12)" in checkout.printed
    assert "2.13.0+cu126, the cu126 build, from PyTorch's index, in place of 2.13.0" in checkout.printed
    assert "uninstall --yes nvidia-cudnn-cu13 torch" in calls
    assert "torch===2.13.0+cu126" in line_with("onnxruntime", calls)
    assert {"--no-cache-dir", "-DGGML_CUDA=ON"} <= set(line_with("pip wheel", calls).split())
    assert calls.index("pip wheel") < calls.index("uninstall --yes llama-cpp-python") < calls.index(".whl")


def test_an_npu_gets_the_listed_pair_and_the_patched_build(checkout, fake_smi, tmp_path):
    fake_smi(info="info-910b3-8card-24.1.rc1.txt")
    (tmp_path / "lib64").mkdir()
    (tmp_path / "lib64/libascendcl.so").touch()
    (tmp_path / "version.cfg").write_text("toolkit_running_version=[9.1.0.1.200:9.1.0]\n")
    words = f"ASCEND_TOOLKIT_HOME={tmp_path}", "TORCH_INDEX=http://127.0.0.1/mirror/"
    assert "pip install" not in checkout.make("plan", *words, accelerator=None)
    plan = checkout.printed
    assert "Ascend910B3, CANN 9.1.0" in plan

    calls = checkout.make("setup", *words, accelerator=None)
    assert checkout.printed.startswith(plan)
    assert "--find-links http://127.0.0.1/mirror/cpu/torch/ torch===2.12.0+cpu" in calls
    assert {"torch===2.12.0+cpu", "torch-npu==2.12.0"} <= set(line_with("onnxruntime", calls).split())
    assert "--soc Ascend910B3" in line_with("patch --wheel", calls)
    assert "pip wheel" not in calls


def test_a_set_up_that_fails_leaves_nothing_marked_as_ready(checkout):
    checkout.make("setup")
    checkout.behave('if [[ $words == *--no-index*===* ]]; then echo "ERROR: Read timed out"; exit 1; fi')
    assert "set TORCH_INDEX to a mirror or to off" in checkout.refusal("setup")
    assert not list(checkout.folder.glob(".venv/.*ready"))
    assert "--find-links" not in checkout.make("run", "TORCH_INDEX=off")


@pytest.mark.parametrize(
    ("line", "state"),
    [
        ("[12/345] Building CUDA object ggml-cuda.dir/mmq.cu.o", "compiling [12/345]"),
        ("[  7%] Building CXX object ggml.cpp.o", "compiling [7%]"),
        (
            "Downloading https://a.example/b/nvidia_cudnn_cu12-9.1-py3.whl (706.8 MB)",
            "fetching nvidia_cudnn_cu12 (706.8 MB)",
        ),
        ("Downloading torch-2.10.0-cp311-cp311-manylinux_2_28_aarch64.whl (146.0 MB)", "fetching torch (146.0 MB)"),
        ("Installing collected packages: av, torch", "unpacking"),
        ("downloading model.safetensors of openai/whisper-base (290.4 MB)", "downloading openai/whisper-base"),
    ],
)
def test_progress_says_what_a_step_is_doing(line, state):
    assert state_in(["Collecting av", line, "a line that tells nothing"]) == state


def test_a_terminal_shows_how_far_the_compiler_is(checkout):
    # pip passes a build's output on only when it is verbose. The count of tries ends a hang.
    checkout.behave("""if [[ $words == "pip wheel"* && $words =~ " "(-v|--verbose)" " ]]; then
        echo "  [12/345] Building CXX object ggml.cpp.o"
        for _ in {1..1200}; do [[ -e seen ]] || sleep 0.05; done
    fi""")
    screen, terminal = os.openpty()
    process = checkout.start("setup", stdout=terminal)
    os.close(terminal)
    shown = b""
    with os.fdopen(screen, "rb", buffering=0) as output, suppress(OSError):  # which is how a terminal ends
        while more := output.read(4096):
            shown += more
            if b"compiling [12/345]" in shown:
                (checkout.folder / "seen").touch()
    _, errors = process.communicate()
    assert process.returncode == 0, errors
    assert b"compiling [12/345]" in shown


def test_an_unknown_accelerator_is_refused(checkout):
    assert checkout.refusal("setup", "ACCELERATOR=tpu") == "error: ACCELERATOR should be cpu, cuda or npu, not tpu"


@pytest.mark.parametrize("accelerator", ["cpu", "cuda", "npu"])
def test_the_torch_backend_needs_no_compiler_no_patch_and_no_llama(checkout, accelerator):
    checkout.behave(
        'if [[ $words == *"index versions"*/cu128/* ]]; then echo "Available versions: 2.10.0+cu128"; exit; fi'
    )
    calls = checkout.make("run", "BACKEND=torch", "CXX=absent", f"ACCELERATOR={accelerator}", "TORCH_NPU=2.12.0")
    assert "tokenizers" in calls
    assert not any(word in calls for word in ("llama", "pip wheel", "patch"))
    assert "--backend torch" in calls.splitlines()[-1]


def test_without_a_compiler_run_takes_torch_and_says_so_and_a_compiler_later_adds_llama(checkout):
    assert "so this uses --backend torch" in checkout.start("run", "CXX=absent").communicate()[1]
    assert "--backend torch" in (checkout.folder / "calls").read_text().splitlines()[-1]
    assert "BACKEND=torch" in checkout.refusal("run", "CXX=absent", "BACKEND=builtin")
    calls = checkout.make("run")
    assert "pip wheel" in calls
    assert "--backend" not in calls
    assert "pip install" not in checkout.make("run", "BACKEND=torch")


def test_measure_stops_at_a_device_that_computes_wrongly(checkout):
    calls = checkout.make("measure", "BACKEND=torch", "ARGS=--device cuda:1").splitlines()
    commands = [line.split() for line in calls if line.startswith("omni_pipeline ")]
    assert [words[1] for words in commands] == ["synth", "verify", "duplex", "capacity", "capacity"]
    assert all({"torch", "cuda:1"} <= set(words) for words in commands[1:])
    checkout.behave('if [[ $words == *verify* ]]; then echo "error: llm did not agree" >&2; exit 1; fi')
    assert checkout.refusal("measure", "BACKEND=torch") == "error: llm did not agree"
    assert "duplex" not in (checkout.folder / "calls").read_text()
