"""The real ggml-cann on a double of the runtime. The double's operators mostly compute nothing."""

import json
import os
import re
import subprocess
import sys

import cann_build
import llama_cpp
import numpy as np
import pytest
from helpers import quiet, write_wav

from omni_pipeline import OmniError
from omni_pipeline.devices.ascend.install import check_headers
from omni_pipeline.devices.ascend.patches import patch_folder

pytest_plugins = ["fake_tools"]
pytestmark = pytest.mark.slow  # it compiles ggml-cann twice

# Each patch's cases, and what the stock backend says as it fails.
CASES = [
    ("01", "set_async", "aclrtMemcpyAsync"),
    ("02", "get_async", "aclrtMemcpyAsync"),
    ("03", "event_record", "aclrtRecordEvent"),
    ("04", "event_wait", "aclrtStreamWaitEvent"),
    ("05", "sqr_twice", "dst->src[1] == nullptr"),
    ("06", "host_buffer", "!props.caps.host_buffer"),
    ("A", "attention_mask", "the additive term is not finite"),
    ("C", "free", "aclrtSynchronizeDevice"),
    ("D", "free_unused", "this thread has no context"),
    ("E", "copy", "aclrtMemcpy("),
    ("E", "copy_async", "aclrtMemcpyAsync"),
    ("F", "pinned", "of pinned memory"),
    ("H", "attention_strides", "key must be contiguous"),
]
DECODERS = [word for name in ("llm", "tts") for word in ("--set", f"stages.{name}.device=npu:3")]


@pytest.fixture(scope="module")
def built(pytestconfig):
    return cann_build.builds(pytestconfig.cache)


def run_case(built, version, case):
    variables = {
        "LD_LIBRARY_PATH": f"{built / version}:{built}/toolkit/lib64",
        "ASCEND_RT_VISIBLE_DEVICES": "0",
        "GGML_NO_BACKTRACE": "1",
    }
    return subprocess.run([built / "cases", case], env=variables, capture_output=True, text=True, cwd=built)


@pytest.mark.parametrize(("patch", "case", "complaint"), CASES)
def test_a_fault_shows_before_its_patch_and_not_after(built, patch, case, complaint):
    before, after = run_case(built, "stock", case), run_case(built, "patched", case)
    assert before.returncode != 0
    assert complaint in before.stderr
    assert after.returncode == 0, after.stderr
    assert case in next(patch_folder().glob(f"{patch}-*")).read_text()


def test_the_stock_backend_works_where_it_has_no_fault(built):
    assert run_case(built, "stock", "set_and_get").returncode == 0


def test_the_backend_reaches_the_wheel_only_with_patch_b(built):
    rule = r'DESTINATION "/llama_cpp/lib" TYPE SHARED_LIBRARY FILES[^)]*libggml-cann\.so'
    rules = [(built / version / "cmake_install.cmake").read_text() for version in ("stock", "patched")]
    assert [bool(re.search(rule, text)) for text in rules] == [False, True]


def test_a_toolkit_without_the_newer_header_serves_only_with_patch_i(built, pytestconfig):
    assert not (built / "toolkit" / cann_build.NEWER_HEADER).exists()  # so it was when the patched build was made
    with pytest.raises(OmniError, match=r"\(aclnnop/aclnn_recurrent_gated_delta_rule.h\)"):
        check_headers(cann_build.downloads(pytestconfig.cache) / "source", built / "toolkit")


def test_every_patch_has_a_test():
    assert {path.name.split("-")[0] for path in patch_folder().iterdir()} == {"B", "I", *(case[0] for case in CASES)}


@pytest.fixture
def on_double(built, fake_smi):
    """Run a command in a process that has eight NPUs, torch_npu and a llama.cpp with CANN."""
    fake_smi(info="info-910b3-8card-24.1.rc1.txt", usages="usages-910c-busy-abridged.txt")

    def run(*words, version="patched", **variables):
        variables |= {"ASCEND_TOOLKIT_HOME": str(built / "toolkit"), "GGML_NO_BACKTRACE": "1"}
        variables |= {"CANN_BACKEND": str(built / version / "libggml-cann.so")} if version else {}
        command = [sys.executable, cann_build.DOUBLE / "torch_npu.py", *map(str, words)]
        return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)

    return run


@pytest.fixture
def duplex(on_double, tiny, tmp_path):
    """Three seconds, in which the model only listens, with both decoders on the fourth NPU."""

    def run(*words, model=tiny, **options):
        recording = write_wav(tmp_path / "quiet.wav", quiet(3))
        common = "--input", recording, "--stream-interval", 0, "-o", tmp_path, "--device", "cpu", *DECODERS
        return on_double("duplex", "-m", model, *common, *words, **options)

    return run


def only_line(done):
    assert done.returncode == 1, done.stderr
    (line,) = done.stderr.splitlines()
    return line


def test_our_decoders_run_on_the_patched_build_from_their_stage_threads(duplex, tmp_path):
    done = duplex("-v", "--set", "flash_attention=true")
    assert done.returncode == 0, done.stderr[-2000:]
    for stage in ("llm", "tts"):
        assert re.search(rf"omni-{stage}: .*CANN0 model buffer size", done.stderr)
        assert re.search(rf"omni-{stage}: .*CANN0 KV buffer size", done.stderr)
        assert re.search(rf"omni-{stage}: .*CANN0 compute buffer size.*matches", done.stderr), "not closed there"
        assert re.search(rf"{stage} +npu:3", done.stdout)
    report = json.loads((tmp_path / "perf_report.json").read_text())["omni_pipeline"]
    assert (report["status"], report["frames_done"]) == ("complete", 3)
    assert report["device_peaks"]["npu:3"]["hbm_bandwidth_percent"] == 27


def test_a_build_without_cann_is_refused(duplex):
    assert "has no CANN0 backend; run `omni-pipeline patch --install`" in only_line(duplex(version=None))


def test_flash_attention_is_refused_without_the_mask_patch(duplex):
    assert "unpatched ggml-cann" in only_line(duplex("--set", "flash_attention=true", version="stock"))


def test_nan_names_the_likely_setting(duplex):
    done = duplex("--set", "flash_attention=true", "--set", "force_listen_count=0", ACL_DOUBLE_FAULT="nan")
    assert re.search("llm stage failed at frame 1: NaN.*flash_attention is the likely cause", only_line(done))


def test_the_runtimes_last_words_are_shown_when_ggml_aborts(duplex):
    done = duplex(ACL_DOUBLE_FAULT="the card fell off the bus")
    assert done.returncode < 0
    assert "CANN error: the card fell off the bus" in done.stderr


def test_weights_that_stay_on_the_cpu_are_noticed_whatever_the_header_check_allows(built, on_double, tiny, tmp_path):
    quantised = tmp_path / "q4k.gguf"
    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_K_M
    assert llama_cpp.llama_model_quantize(bytes(tiny), bytes(quantised), params) == 0
    (tmp_path / "sitecustomize.py").write_text(
        "from omni_pipeline.devices import ggml\nggml._ON_NPU += ('Q4_K', 'Q6_K')"
    )
    np.savez(tmp_path / "in.npz")
    words = "probe", "llm", "-m", quantised, "--device", "npu", "--in", tmp_path / "in.npz", "--out", tmp_path / "o"
    done = on_double(*words, PYTHONPATH=os.pathsep.join([str(tmp_path), *sys.path]))
    assert re.search(r"only 0\.0 of [0-9.]+ MiB of its weights reached npu:0", only_line(done))


def test_verify_catches_a_device_that_computes_nonsense(on_double, tiny):
    done = on_double("verify", "-m", tiny, "--device", "npu", "--only", "llm", "tts")
    assert done.returncode == 1
    assert len(re.findall(r"^(llm|tts) +npu:0 .* (WRONG|FAILED: NaN)", done.stdout, re.M)) == 2, (
        done.stdout + done.stderr
    )
