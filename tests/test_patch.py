"""`patch`, on the real source package. The tests that download it are slow."""

import re
import shutil
import subprocess
import sys
import zipfile

import cann_build
import pytest
from cann_build import BACKEND
from helpers import ROOT

from omni_pipeline.devices.ascend import install
from omni_pipeline.devices.ascend.patches import patch_folder

pytest_plugins = ["fake_tools"]


@pytest.fixture
def tree(pytestconfig, tmp_path):
    source, tree = cann_build.downloads(pytestconfig.cache) / "source", tmp_path / "a tree"
    shutil.copytree(source / BACKEND, tree / BACKEND)
    shutil.copy(source / "CMakeLists.txt", tree)
    return tree


def contents(tree):
    return {path.relative_to(tree): path.read_bytes() for path in tree.rglob("*") if path.is_file()}


def states(out):
    return {line[12:].split("-")[0]: line[:12].strip() for line in out.splitlines()[:-1]}


def change(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def test_each_patch_is_headed_by_symptom_cause_and_evidence():
    patches = sorted(patch_folder().iterdir())
    assert [path.name.split("-")[0] for path in patches] == [*(f"0{n}" for n in range(1, 7)), *"ABCDEFHI"]
    for path in patches:
        assert all(f"\n{field}: " in path.read_text() for field in ("Symptom", "Cause", "Evidence"))


@pytest.mark.slow
def test_check_then_apply_then_repeat(cli, tree, tmp_path):
    before, by_git = contents(tree), shutil.copytree(tree, tmp_path / "by-git")
    code, out, _ = cli("patch", "--check", tree)
    assert (code, set(states(out).values()), contents(tree)) == (0, {"missing"}, before)
    for expected in ("applied", "present"):
        code, out, _ = cli("patch", tree)
        assert (code, set(states(out).values())) == (0, {expected})
    subprocess.run(["git", "apply", *sorted(patch_folder().iterdir())], cwd=by_git, check=True)
    assert contents(tree) == contents(by_git) != before


@pytest.mark.slow
def test_nothing_changes_when_one_patch_does_not_fit(refused, tree):
    change(tree / BACKEND / "aclnn_ops.cpp", "// Step 2.5", "// Then")
    before = contents(tree)
    for words in ((), ("--check",)):
        assert "H-contiguous-attention does not fit aclnn_ops.cpp" in refused("patch", tree, *words)
    assert contents(tree) == before


@pytest.mark.slow
def test_a_forks_layout_own_fixes_and_line_ends_are_respected(cli, tree):
    fork = tree / "vendor/llama.cpp"
    path, call = tree / BACKEND / "ggml-cann.cpp", "    ACL_CHECK(aclrtRecordEvent((aclrtEvent)"
    change(path, call, f"    ggml_cann_set_device(0);  // theirs\n{call}")
    wait = "        ACL_CHECK(aclrtStreamWaitEvent(cann_ctx->"
    change(path, wait, f"        // ggml_cann_set_device(0);\n{wait}")
    change(path, "    size_t memcpy_size =", "        size_t memcpy_size =")
    path.write_bytes(b"// caf\xe9\r\n" + path.read_bytes().replace(b"\n", b"\r\n"))
    code, out, _ = cli("patch", fork)
    assert (code, [states(out)[name] for name in ("03", "04", "B")]) == (0, ["present", "applied", "not needed"])
    data = path.read_bytes()
    assert data.startswith(b"// caf\xe9")
    assert data.count(b"\n") == data.count(b"\r\n")
    assert b"\n        ggml_cann_set_device(dst_ctx->device);\r\n        size_t memcpy_size" in data


def test_misuse_is_refused(refused, tmp_path, monkeypatch):
    monkeypatch.delenv("ASCEND_TOOLKIT_HOME", raising=False)
    assert "neither an unpacked llama-cpp-python" in refused("patch", tmp_path)
    assert "needs a source tree" in refused("patch")
    assert "set_env.sh" in refused("patch", "--install")


@pytest.mark.slow
def test_install_builds_the_patched_tree_for_the_chip_at_hand(cli, tree, fake_smi, tmp_path, monkeypatch):
    fake_smi(info="info-910b4-container-24.1.rc3.txt")
    for path in (tmp_path / "lib64/libascendcl.so", tree / "llama_cpp/__init__.py"):
        path.parent.mkdir()
        path.touch()
    monkeypatch.setenv("ASCEND_TOOLKIT_HOME", str(tmp_path))
    code = "".join(path.read_text() for path in (*(tree / BACKEND).glob("*.[ch]*"), *patch_folder().iterdir()))
    headers = {tmp_path / "include" / name for name in re.findall(r"#include <(aclnnop/.*)>", code)}
    (tmp_path / "include/aclnnop").mkdir(parents=True)
    for header in headers:
        if not any(newer in header.name for newer in ("recurrent_gated_delta_rule", "grouped_matmul_v3")):
            header.touch()
    calls = []
    monkeypatch.setattr(install, "fetch_source", lambda _: tree)
    monkeypatch.setattr(install, "pip", lambda _, *words, **variables: calls.append((words, variables["CMAKE_ARGS"])))
    code, _, (line,) = cli("patch", "--install")
    assert (code, "includes (aclnnop/aclnn_grouped_matmul_v3.h): install" in line, calls) == (1, True, [])

    (tmp_path / "include/aclnnop/aclnn_grouped_matmul_v3.h").touch()
    assert cli("patch", "--install")[0] == cli("patch", "--wheel", tmp_path)[0] == 0
    (words, flags), for_wheel = calls
    assert words == ("install", tree)
    assert for_wheel[0] == ("wheel", "--no-deps", "--wheel-dir", tmp_path, tree)
    assert {"-DGGML_CANN=ON", "-DSOC_TYPE=Ascend910B4"} <= set(flags.split())
    assert set(states(cli("patch", "--check", tree)[1]).values()) == {"present"}
    assert f'"{install.LLAMA_CPP_PYTHON}"' in (ROOT / "pyproject.toml").read_text()


@pytest.mark.slow
def test_a_wheel_patches_with_the_standard_library_alone(tree, tmp_path):
    install.pip("build the wheel", "wheel", "--no-deps", "-w", tmp_path, ROOT)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    command = [sys.executable, "-S", "-m", "omni_pipeline", "patch", tree]
    done = subprocess.run(command, cwd=tmp_path / "site", env={}, capture_output=True, text=True)
    assert "14 applied" in done.stdout, done.stderr
