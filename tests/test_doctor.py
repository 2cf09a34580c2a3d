"""`doctor`, `verify`, and the readers of npu-smi."""

import json
import os
import re

import numpy as np
import pytest
import torch
from fake_tools import kunpeng
from helpers import ROOT

from omni_pipeline import Settings
from omni_pipeline.commands import doctor as command
from omni_pipeline.commands import verify
from omni_pipeline.commands.doctor import software
from omni_pipeline.conformance.probes import probe
from omni_pipeline.conformance.trials import worst_error
from omni_pipeline.devices.ascend import smi, toolkit
from omni_pipeline.errors import OmniError
from omni_pipeline.minicpm.bundle import FILES
from omni_pipeline.recipes import find_model
from omni_pipeline.recipes.memory import seat_bytes, weight_bytes

pytest_plugins = ["fake_tools"]

# The count, and the last chip's card, chip, bus id and HBM.
INFO = {
    "info-310b4-23.0.0.txt": (1, 0, 0, None, None, None),
    "info-910b2c-23.0.2.1.txt": (2, 1, 0, "0000:19:00.0", 20687, 65536),
    "info-910b3-8card-24.1.rc1.txt": (8, 7, 0, "0000:42:00.0", 3315, 65536),
    "info-910b4-8card-25.2.2.txt": (8, 7, 0, "0000:42:00.0", 2653, 32768),
    "info-910b4-container-24.1.rc3.txt": (4, 7, 0, "0000:42:00.0", 2833, 32768),
    "info-910c-2card-25.2.0.txt": (4, 1, 1, "0000:39:00.0", 10568, 65536),
    "info-910c-container-25.5.0.txt": (2, 6, 1, "0000:87:00.0", 2882, 65536),
}
MAPS = {
    "map-910b2-8card-25.5.1.txt": [(n, n, 0, "910B2") for n in range(8)],
    "map-910b3-container.txt": [(0, 3, 0, "910B3"), (1, 4, 0, "910B3")],
    "map-910c-abridged.txt": [(n, n // 2, n % 2, "Ascend910") for n in range(4)],
}
TOPOS = {"topo-910b3-8card-24.1.rc1.txt": 96, "topo-910b4-8card-25.2.2.txt": 96, "topo-910c-16die.txt": None}
USAGES = {
    "usages-310p-2chip.txt": {0: (0, None), 1: (0, None)},
    "usages-910b1-23.0.rc2.txt": {0: (0, 2621)},
    "usages-910c-busy-abridged.txt": {0: (2, 10485), 1: (12, 10485)},
}
BOARDS = {
    "board-910b4-25.2.2.txt": "25.2.2, firmware 7.7.0.10.220, on a 910B",
    "board-910c-26.0.rc1.txt": "26.0.rc1, firmware 7.8.0.5.216, on a 910C",
}
LSCPU = "lscpu-kunpeng920-256core.txt"


@pytest.fixture
def doctor(cli, tmp_path, monkeypatch):
    """The devices and the findings on a Kunpeng whose CPUs 0-159 we may use. No child process is started."""
    monkeypatch.setattr(command, "SYSFS", kunpeng(tmp_path / "sys", buses={"c1": 6}))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(160)))
    monkeypatch.setattr(software, "_python", lambda *_: '{"version": "0.3.38", "kinds": [], "patched": false}')

    def run(*words):
        code, out, errors = cli("doctor", "--json", *words)
        report = json.loads(out)
        assert (code, errors) == (any(each["level"] == "error" for each in report["findings"]), [])
        assert all(bool(each["mend"]) == (each["level"] != "ok") for each in report["findings"])
        lines = ["{level} {check}: {detail} -> {mend}".format(**each) for each in report["findings"]]
        return report["devices"], "\n".join(lines)

    return run


def test_every_sample_is_tested(shared):
    names = {path.name for path in (shared / "inputs/npu-smi").glob("*.txt")}
    assert names == {*INFO, *MAPS, *TOPOS, *USAGES, *BOARDS, LSCPU}


@pytest.mark.parametrize("name", INFO)
def test_info_alone_is_enough(doctor, fake_smi, name):
    fake_smi(info=name)
    devices, findings = doctor()
    keys = "card", "chip", "bus_id", "hbm_used_mb", "hbm_total_mb"
    assert (len(devices), *(devices[-1][key] for key in keys)) == INFO[name]
    assert [each["logical"] for each in devices] == list(range(len(devices)))
    assert "warning npu-smi: `npu-smi info -m` failed: This device does not support" in findings
    assert ("a 310B4 is not supported" in findings) == ("its health is Alarm" in findings) == ("310" in name)


@pytest.mark.parametrize("name", MAPS)
def test_the_map_stands_in_when_info_fails(doctor, fake_smi, name):
    fake_smi(map=name, board="board-910b4-25.2.2.txt", usages="usages-910b1-23.0.rc2.txt")
    devices, findings = doctor()
    assert [(each["logical"], each["card"], each["chip"], each["name"]) for each in devices] == MAPS[name]
    assert (devices[0]["bus_id"], devices[0]["hbm_total_mb"]) == ("0000:c1:00.0", 65536)
    assert "`npu-smi info` failed" in findings


@pytest.mark.parametrize("name", TOPOS)
def test_cpus_come_from_sysfs_or_the_topology_and_are_those_allowed(doctor, fake_smi, tiny, name):
    fake_smi(info="info-910b3-8card-24.1.rc1.txt", topo=name)
    devices, findings = doctor("-m", tiny)
    assert (devices[0]["cpus"], devices[0]["near_cpus"]) == (list(range(144, 160)), list(range(144, 168)))
    assert devices[2]["cpus"] == (TOPOS[name] and list(range(96, 120)))
    assert re.search("ok NUMA: NUMA node 6.*vocoder: cpu x12 on CPUs 144-155", findings)


@pytest.mark.parametrize("name", USAGES)
def test_usages(shared, name):
    usages = smi.parse_usages((shared / "inputs/npu-smi" / name).read_text())
    assert {chip: (each["aicore_percent"], each.get("hbm_used_mb")) for chip, each in usages.items()} == USAGES[name]


@pytest.mark.parametrize("name", BOARDS)
def test_the_driver_the_host_and_a_busy_card(doctor, fake_smi, fake_tool, shared, name):
    fake_smi(info="info-910c-container-25.5.0.txt", board=name)
    fake_tool("lscpu", f"#!/bin/sh\ncat '{shared}/inputs/npu-smi/{LSCPU}'")
    _, findings = doctor()
    assert f"ok driver: {BOARDS[name]}" in findings
    assert "ok host: Kunpeng-920, 8 NUMA node(s)" in findings
    assert "it is in use: VLLMStageEngi (pid 8779, 9606 MB)" in findings
    assert "in use" not in doctor("--device", "npu:1")[1]


def test_a_cut_off_answer_is_never_a_crash(shared):
    for path in (shared / "inputs/npu-smi").glob("[imu]*.txt"):
        text, parse = path.read_text(), getattr(smi, f"parse_{path.name.split('-')[0]}")
        counts = [len(parse(text[:end])) for end in range(0, len(text), 23)]
        assert counts == sorted(counts)


def test_a_driver_that_answers_nothing_is_an_error(doctor, fake_smi):
    fake_smi()
    devices, findings = doctor()
    assert (devices, "error driver: `npu-smi info` failed" in findings) == ([], True)
    assert "error" not in doctor("--device", "cpu")[1]


def test_each_fault_of_the_set_up_is_found_with_its_mend(doctor, fake_smi, tiny, monkeypatch):
    fake_smi(info="info-910b4-container-24.1.rc3.txt")
    monkeypatch.setenv("GGML_CANN_WEIGHT_NZ", "on")
    monkeypatch.setenv("CPU_AFFINITY_CONF", "1")
    monkeypatch.delenv("ASCEND_TOOLKIT_HOME", raising=False)
    _, findings = doctor("-m", tiny, "--device", "npu:7", "--set", "kv_cache=q8_0")
    for expected in (
        "error device: npu:7 is logical device 7, and npu-smi lists 0-3",
        "error variables: GGML_CANN_WEIGHT_NZ is on.* -> unset it",
        "warning variables: CPU_AFFINITY_CONF",
        "error CANN: ASCEND_TOOLKIT_HOME is not set -> source",
        "error llama.cpp: .* has no CANN device -> run `omni-pipeline patch --install`",
        "error model: kv_cache is q8_0",
        "warning NUMA: not pinned",
    ):
        assert re.search(expected, findings)


def test_memory_that_is_too_small_is_found(doctor, fake_smi, tiny, tmp_path):
    assert "ok memory: the host" in doctor("-m", tiny, "--device", "cpu")[1]
    (tmp_path / "sys/fs/cgroup").mkdir(parents=True)
    (tmp_path / "sys/fs/cgroup/memory.max").write_text("1000000000\n")
    findings = doctor("-m", tiny, "--device", "cpu", "-c", 1_000_000)[1]
    assert "error memory: the host has 1.0 GB free; weights and caches take 2.1 GB" in findings
    folder = fake_smi(info="info-910b4-8card-25.2.2.txt")
    (folder / "info").write_text((folder / "info").read_text().replace("2653 /", "32000/"))
    assert "error memory: npu:0 has 0.8 GB free" in doctor("-m", tiny, "-c", 1_000_000)[1]


@pytest.mark.parametrize(
    ("cann", "version", "torch_npu", "level", "mend"),
    [
        ("9.1.0-beta.3", "2.12.0+cpu", "2.12.0", "ok", None),
        ("9.1.0", "2.12.0", "2.12.0.post2", "ok", None),
        ("8.3.RC1.alpha003", "2.7.1", "2.7.1", "ok", None),
        ("8.5.2", "2.9.0", "2.9.0", "ok", None),
        ("8.3.RC2", "2.9.0", "2.9.0", "warning", "torch-npu==2.8.0"),
        ("9.1.1", "2.12.0", "2.12.0", "warning", "torch-npu==2.12.0.post2"),
        ("8.5.0", "2.13.0", "2.9.0", "error", "torch-npu==2.9.0, on the CPU build of torch==2.9.0"),
        ("9.0.0", "2.9.0", None, "error", "torch-npu==2.9.0.post2"),
        ("10.0.0", "2.14.0", "2.14.0", "warning", "that the vendor lists"),
    ],
)
def test_the_torch_pair(cann, version, torch_npu, level, mend):
    finding = software.check_pair(cann, version, torch_npu)
    assert finding.level == level
    assert mend is None or mend in finding.mend


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("aarch64-linux/ascend_toolkit_install.info", "package_name=x\nversion=8.5.0\ninnerversion=V100R001\n"),
        ("version.cfg", "# version: 1.0\nruntime_running_version=[8.5.0.1.200:8.5.0]\n"),
    ],
)
def test_the_version_of_cann(tmp_path, name, text):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text(text)
    assert toolkit.toolkit_version(tmp_path) == "8.5.0"


def test_doctor_on_this_machine(cli, linked_tiny):
    code, out, _ = cli("doctor", "-m", linked_tiny, "--device", "cpu")
    assert (code, bool(re.search(r"ok +llama.cpp +llama-cpp-python 0.3.38 for cpu", out))) == (0, True)
    (linked_tiny.parent / FILES["hifigan2"]).unlink()
    code, out, _ = cli("doctor", "-m", linked_tiny, "--device", "cpu")
    assert (code, bool(re.search(r"error +model +.*hifigan2.gguf.*\n +mend: ", out))) == (1, True)


@pytest.mark.slow
def test_verify_runs_every_module_and_measures_a_real_difference(cli, tiny):
    errors = errors_in_float16(cli, tiny, "--backend", "torch", "--set", "fixed_shapes=true", "-c", "1024")
    assert list(errors) == ["apm", "apm clip", "vpm", "llm", "tts", "flow", "vocoder"]
    assert min(errors.values()) > 0


def test_verify_runs_only_the_modules_asked_for(cli, tiny):
    errors = errors_in_float16(cli, tiny, "--only", "apm", "tts")
    assert list(errors) == ["apm", "apm clip"]  # llama.cpp takes no notice of `precision`
    assert min(errors.values()) > 0


def errors_in_float16(cli, tiny, *words):
    code, out, _ = cli("verify", "-m", tiny, "--device", "cpu", "--set", "precision=float16", *words)
    assert code == 0
    return {name: float(error) for name, error in re.findall(r"^(\w+|apm clip) +cpu +([0-9.]+) .* ok$", out, re.M)}


def test_verify_does_not_pass_for_want_of_a_device(refused, tiny):
    assert "found no device" in refused("verify", "-m", tiny)
    assert "nothing was compared" in refused("verify", "-m", tiny, "--device", "cpu")
    assert "device npu:99" in refused("verify", "-m", tiny, "--device", "npu:99")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "error", "row"),
    [
        ((), 0.057, "0.05 .* WRONG"),
        (("--llm-quant", "int4"), 0.057, "0.2 .* ok"),
        (("--llm-quant", "int4"), 0.9, "0.2 .* WRONG"),
    ],
)
def test_the_limit_allows_for_rounded_activations_and_not_for_a_wrong_kernel(cli, tiny, monkeypatch, words, error, row):
    """0.057 is what the CPU's own rounding makes of Q4_K_M."""

    def on_a_card(model, stage, inputs):
        outputs = probe(model, stage, inputs)
        if model.settings.micro_batch == 128:
            outputs["hidden"] = outputs["hidden"] * (1 + error)
        return outputs

    monkeypatch.setattr(verify, "probe", on_a_card)
    code, out, _ = cli("verify", "-m", tiny, "--device", "cpu", "--set", "micro_batch=128", "--only", "llm", *words)
    assert re.search(rf"^llm +cpu +[0-9.]+ +{row}$", out, re.M), out
    assert code == row.endswith("WRONG")


def test_a_module_that_fails_is_named_with_its_cause_and_not_as_a_disagreement(refused, tiny, monkeypatch):
    def without_room(model, stage, inputs):
        raise OmniError("the card has no room")

    monkeypatch.setattr(verify, "probe", without_room)
    line = refused("verify", "-m", tiny, "--device", "cpu", "--set", "micro_batch=128", "--only", "llm")
    assert line.endswith("llm failed: the card has no room")


def test_verifys_last_line_gives_each_cause_once_with_its_side_and_advises_on_the_rest(refused, tiny, monkeypatch):
    def probe(model, stage, inputs):
        is_tried = bool(model.settings.fixed_shapes)
        if stage == "apm" and is_tried:
            raise RuntimeError("no such operator")
        if stage == "vpm" and not is_tried:
            raise OmniError("no room")
        return {"values": np.full((1, 4), 2.0 if is_tried else 1.0)}

    monkeypatch.setattr(verify, "probe", probe)
    line = refused(
        "verify", "-m", tiny, "--device", "cpu", "--set", "fixed_shapes=true", "--only", "apm", "vpm", "flow"
    )
    assert "apm, apm clip failed: RuntimeError: no such operator;" in line
    assert "vpm failed: on the CPU's side, no room;" in line
    assert "flow did not agree with the CPU: try " in line


@pytest.mark.slow
def test_a_vocoder_that_a_cards_config_leaves_on_the_cpu_is_held_to_another_library(cli, tiny):
    code, out, _ = cli("verify", "-m", tiny, "--config", ROOT / "configs/910b.toml", "--only", "vocoder")
    (error,) = re.findall(r"^vocoder +cpu +([0-9.]+) .* ok$", out, re.M)
    assert (code, float(error) < 0.005) == (0, True)
    assert "all 1 agree" in out


def test_a_torch_that_is_too_new_for_the_driver_is_named(refused, fake_tool, tiny, monkeypatch):
    fake_tool("nvidia-smi", '#!/bin/sh\ncase $1 in *compute_cap) exit 2 ;; *) echo "Tesla T4, 535.104.05" ;; esac')
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    line = refused("verify", "-m", tiny, "--device", "cuda")
    assert "this torch is for CUDA 13.0, and driver 535.104.05 runs only CUDA 12" in line


def test_one_wrong_row_or_value_is_the_error():
    wanted = {"a": np.ones((100, 4), np.float32), "b": np.ones(4, np.float32)}
    got = {name: values.copy() for name, values in wanted.items()}
    got["a"][7] = 1.5
    assert worst_error(got, wanted) == (0.5, "a")
    got["b"][0] = np.nan
    assert worst_error(got, wanted) == (np.inf, "b")


def test_it_examines_the_model_that_would_run(cli, tiny, tmp_path):
    assert "vad" in cli("doctor", "--device", "cpu")[1]
    voice = ("--voice", tmp_path / "absent.gguf")
    code, text, _ = cli("doctor", "--device", "cpu", "-m", tiny, *voice)
    assert code and "absent.gguf" in text and "vpm" in text
    code, text, _ = cli("doctor", "--device", "cpu", "-m", tiny, "--backend", "omni")
    assert code and "llama.cpp-omni" in text


def test_it_judges_the_llm_as_llm_quant_would_run_it(doctor, tiny, tmp_path):
    model = find_model(Settings(model=tiny, device="cpu"))
    as_it_is = weight_bytes(model)["cpu"] + seat_bytes(model)["cpu"]
    (tmp_path / "sys/fs/cgroup").mkdir(parents=True)
    (tmp_path / "sys/fs/cgroup/memory.max").write_text(f"{as_it_is - 1}\n")
    plain, quantised = (doctor("-m", tiny, "--device", "cpu", *flags)[1] for flags in ((), ("--llm-quant", "int4")))
    assert "error memory" in plain and "to run as" not in plain
    assert "warning memory" in quantised and "F16, to run as int4" in quantised
