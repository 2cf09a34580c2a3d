import os
from pathlib import Path

import pytest
from fake_tools import kunpeng
from helpers import converse, quiet, unavailable

from omni_pipeline import Settings, open_engine
from omni_pipeline.devices.placing import arrange, node_of
from omni_pipeline.runtime.placement import SYSFS, allowed_cpus, format_cpus

pytest_plugins = ["fake_tools"]

EIGHT_CARDS = {"info": "info-910b3-8card-24.1.rc1.txt", "topo": "topo-910b3-8card-24.1.rc1.txt"}
LAUNCHERS = ("vpm", "apm", "llm", "tts", "flow")


@pytest.fixture
def placed(tmp_path, monkeypatch):
    """The LLM's and the vocoder's CPUs and threads, and the reason given, with all but the vocoder on the device."""

    def run(device, settings=(), allowed=range(256), vocoder="cpu", **host):
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(allowed))
        devices = dict.fromkeys(LAUNCHERS, device) | {"vocoder": vocoder}
        placements = arrange(Settings().changed(dict(settings)), devices, kunpeng(tmp_path / "sys", **host))
        both = placements["llm"], placements["vocoder"]
        return *((each.cpus and format_cpus(each.cpus), each.threads) for each in both), both[1].reason

    return run


def test_the_vocoder_gets_the_cards_node_less_the_cores_that_launch(fake_smi, placed):
    fake_smi(**EIGHT_CARDS)
    reason = "NUMA node 6, because npu:0 (910B3, logical 0, card 0, chip 0) is near CPUs 144-167"
    assert placed("npu:0") == (("162-167", 1), ("144-161", 18), reason)
    assert placed("npu:6")[:2] == (("66-71", 1), ("48-65", 18))
    assert placed("npu:0", cores=32)[:2] == (("218-223", 1), ("192-217", 24))
    assert placed("npu:0", vocoder="npu:0")[:2] == (("144-167", 1), ("144-167", 4))


def test_the_index_leads_through_the_variable_and_the_containers_numbering(fake_smi, placed, monkeypatch):
    fake_smi(info="info-910b4-container-24.1.rc3.txt")
    assert "node 4, because npu:1 (910B4, logical 1, card 3," in placed("npu:1", cores=32)[2]
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "1,3")
    assert "node 2, because npu:1 (910B4, logical 3, card 7," in placed("npu:1", cores=32)[2]


@pytest.mark.parametrize("buses", [{}, {"81": -1}])
def test_npu_smi_is_asked_when_the_kernel_does_not_know(fake_smi, placed, buses):
    fake_smi(**EIGHT_CARDS)
    assert placed("npu:2", buses=buses)[1] == ("96-113", 18)


def test_nothing_is_pinned_to_a_guess(fake_smi, placed):
    fake_smi(info="info-910c-2card-25.2.0.txt", topo="topo-910c-16die.txt")
    llm, vocoder, reason = placed("npu:3")
    assert (llm, vocoder) == ((None, 1), (None, 16))
    assert reason.startswith("not pinned, because the node of npu:3 is unknown")


def test_only_allowed_cpus_are_used(fake_smi, placed):
    fake_smi(**EIGHT_CARDS)
    # Two cores are too few for five launching threads, which may then use the others too.
    assert placed("npu:0", allowed=range(140, 152))[:2] == (("144-151", 1), ("144-149", 6))
    assert placed("npu:0", allowed=[144])[:2] == (("144", 1),) * 2
    _, vocoder, reason = placed("npu:0", allowed=range(8))
    assert vocoder == (None, 8)
    assert reason.endswith("near CPUs 144-167 and this process may only use 0-7")


def test_settings_win_over_the_card(fake_smi, placed):
    fake_smi(**EIGHT_CARDS)
    assert placed("npu:0", {"numa_node": 1})[:2] == (("42-47", 1), ("24-41", 18))
    assert placed("npu:0", {"numa_node": "off"}) == ((None, 1), (None, 16), "")
    assert placed("npu:0", {"stages.vocoder.cpus": "152-167"})[:2] == (("146-151", 1), ("152-167", 16))
    assert placed("npu:0", {"stages.vocoder.numa_node": 7})[1] == ("168-191", 24)
    assert placed("npu:0", {"gpu_layers": 20})[0] == ("144-162", 19)


def test_a_gpus_node_comes_from_its_bus(fake_tool, placed):
    fake_tool("nvidia-smi", "#!/bin/sh\necho 'NVIDIA H100, 00000000:C1:00.0'")
    assert placed("cuda:0")[1:] == (("144-161", 18), "NUMA node 6, because cuda:0 (NVIDIA H100) is near CPUs 144-167")


def test_a_host_without_a_card_uses_one_node(placed):
    assert placed("cpu", allowed=range(40, 72)) == (*[("48-71", 16)] * 2, "NUMA node 2, which has the most usable CPUs")


def test_the_kernel_shows_the_mask_on_the_vocoders_threads_and_on_no_others(tiny):
    import onnxruntime  # noqa: F401 - whatever it starts on import is no part of a pool

    allowed = allowed_cpus()
    if len(allowed) < 2:
        unavailable("needs two CPUs")
    asked, tasks = frozenset({max(allowed)}), Path("/proc/self/task")
    changes = {"stages.vocoder.cpus": format_cpus(asked), "stages.vocoder.threads": 3, "numa_node": "off", "threads": 2}
    seen = {}

    def note(step):
        seen[step] = {task.name for task in tasks.iterdir()}

    with open_engine(Settings(model=tiny, device="cpu").changed(changes), note) as engine:
        converse(engine, quiet(5))
        masks = {task.name: os.sched_getaffinity(int(task.name)) for task in tasks.iterdir()}
        pinned = {task for task, mask in masks.items() if mask != allowed}
        policies = {path.read_text().split()[1] for task in pinned for path in (tasks / task).glob("numa_maps")}
    # The vocoder loads last: its own thread, and two more in the pool of each of its two networks.
    assert pinned == seen["warming up vpm"] - seen["loading vocoder"]
    assert [masks[task] for task in pinned] == [asked] * 5
    if not policies or "Seccomp:\t0" not in Path("/proc/self/status").read_text():
        pytest.skip("the masks are right; the memory policy needs a kernel with NUMA, and no container's filter")
    assert policies == {f"prefer:{node_of(asked, SYSFS)}"}
