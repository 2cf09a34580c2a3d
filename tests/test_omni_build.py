"""Finding, checking and compiling against a llama.cpp-omni build, on a stand-in tree."""

import re
import shutil
import subprocess
import sys

import pytest
from helpers import ROOT
from omni_tree import write_tree

from omni_pipeline import Settings
from omni_pipeline.backends import open_backend
from omni_pipeline.backends.omni import build
from omni_pipeline.backends.omni.library import SIGNATURES
from omni_pipeline.backends.omni.report import has_build


@pytest.fixture
def tree(tmp_path):
    return write_tree(tmp_path / "a tree, with spaces")


@pytest.fixture
def quick_shim(tmp_path, monkeypatch):
    (tmp_path / "shim").mkdir()
    (tmp_path / "shim/empty.cpp").write_text('#include "vision.h"\n')
    monkeypatch.setattr(build, "SHIM", tmp_path / "shim")
    return tmp_path / "shim/empty.cpp"


@pytest.fixture
def refusal(refused, tiny, tmp_path):
    return lambda *words: refused("duplex", "-m", tiny, "--device", "cpu", "-o", tmp_path / "out", *words)


def test_a_wrong_folder(refusal, tree, tmp_path, monkeypatch):
    assert "no such folder" in refusal("--backend", "omni", "--omni-root", tmp_path / "none")
    assert "has no tools/omni/omni.h" in refusal("--backend", "omni", "--omni-root", tree / "build")
    assert "holds no libomni.so" in refusal("--backend", "omni", "--omni-root", tree, "--omni-build", tmp_path)
    assert build.DEFAULT_ROOT == ROOT / "third_party/llama.cpp-omni"
    monkeypatch.setattr(build, "DEFAULT_ROOT", tmp_path)
    assert f"{tmp_path} is not a llama.cpp-omni tree" in refusal("--backend", "omni")


def test_a_static_or_partial_build(refusal, tree):
    (tree / "build/bin/libllama.so").unlink()
    assert "lacks libllama.so" in refusal("--backend", "omni", "--omni-root", tree)
    (tree / "build/bin/libomni.so").unlink()
    (tree / "build/tools/omni").mkdir(parents=True)
    (tree / "build/tools/omni/libomni.a").touch()
    assert "static build: configure it with -DBUILD_SHARED_LIBS=ON" in refusal("--backend", "omni", "--omni-root", tree)


@pytest.mark.parametrize("name", build._MARKS)
def test_another_revision(refusal, tree, name):
    (tree / name).write_text("MAJOR 0)\nMINOR 9)\nPATCH 4)")
    assert re.search(f"another revision.*{name}.*028fb52", refusal("--backend", "omni", "--omni-root", tree))


def test_headers_that_the_real_shim_cannot_use(refusal, tree):
    assert re.search("cannot build the shim.*ggml-backend.h", refusal("--backend", "omni", "--omni-root", tree))


def test_libraries_that_lack_a_function(refusal, tree, quick_shim):
    quick_shim.write_text("void vision_init(); void start() { vision_init(); }")
    assert re.search("undefined.*vision_init.*028fb52", refusal("--backend", "omni", "--omni-root", tree))


def test_a_cpu_build_has_no_npu(refusal, tree, quick_shim):
    assert "build has no CANN backend" in refusal("--backend", "omni", "--omni-root", tree, "--device", "npu")


def test_no_compiler(refusal, tree, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert "CXX names no-such-compiler" in refusal("--backend", "omni", "--omni-root", tree)
    monkeypatch.delenv("CXX")
    monkeypatch.setenv("PATH", str(tree))
    assert "needs a C++ compiler" in refusal("--backend", "omni", "--omni-root", tree)


def test_the_shim_is_compiled_once_and_again_after_a_change(tree, quick_shim, tmp_path, monkeypatch):
    moved = (tree / "build").rename(tmp_path / "elsewhere")
    found = build.find_build(Settings(omni_root=tree, omni_build=moved))
    shims = [found.shim()]
    with monkeypatch.context() as patch:
        patch.setenv("CXX", "no-such-compiler")
        assert found.shim() == shims[0]
    for changed in (quick_shim, tree / "tools/omni/vision.h", moved / "bin/libggml.so"):
        changed.write_bytes(changed.read_bytes() + b"\n")
        shims.append(found.shim())
    assert len(set(shims)) == 4
    whole = shims[-1].read_bytes()
    shims[-1].write_bytes(whole[:100])
    assert found.shim().stat().st_size == len(whole)


def test_python_declares_what_the_header_does():
    declared = re.findall(r"^op_error op_(\w+)\((.*?)\);", (build.SHIM / "shim.h").read_text(), re.M | re.S)
    counts = {name: re.sub(r"/\*.*?\*/", "", arguments).count(",") + 1 for name, arguments in declared}
    assert counts == {name: len(arguments) for name, arguments in SIGNATURES.items()}


def test_a_mix_with_two_copies_of_ggml_is_refused(refusal, tree, quick_shim):
    assert "set stages.llm.backend to omni" in refusal("--set", "stages.flow.backend=omni")
    assert "set stages.tts.backend to omni" in refusal("--set", "stages.llm.backend=omni")
    open_backend(Settings(omni_root=tree, speech=False).changed({"stages.llm.backend": "omni"}), ["apm", "llm"])


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ("import llama_cpp; claim()", "has loaded another ggml"),
        ("claim(); import llama_cpp", "has loaded llama.cpp-omni"),
    ],
)
def test_a_process_never_loads_a_second_ggml(tree, steps, message):
    start = "import sys, pathlib; from omni_pipeline.backends.omni.one_ggml import claim_ggml\n"
    start += "def claim(): claim_ggml(pathlib.Path(sys.argv[1]))\n"
    done = subprocess.run([sys.executable, "-c", start + steps, tree / "build/bin"], capture_output=True, text=True)
    assert re.search(f"OmniError: this process {message}", done.stderr)


def test_git_ignores_a_tree_in_the_default_place_but_not_our_readme(tmp_path):
    write_tree(tmp_path / "third_party/llama.cpp-omni").joinpath("README.md").touch()
    shutil.copy(ROOT / ".gitignore", tmp_path)
    subprocess.run(["git", "init", "-q"], cwd=tmp_path, check=True)
    seen = subprocess.check_output(["git", "ls-files", "-o", "--exclude-standard"], cwd=tmp_path, text=True)
    assert seen.split() == [".gitignore", "third_party/llama.cpp-omni/README.md"]


def test_a_report_is_due_only_for_a_build_that_is_named_or_present(tree, tmp_path, monkeypatch):
    monkeypatch.setattr(build, "DEFAULT_ROOT", tmp_path)
    assert not has_build(Settings())
    assert has_build(Settings(omni_root=tree))
    monkeypatch.setattr(build, "DEFAULT_ROOT", tree)
    assert has_build(Settings())
