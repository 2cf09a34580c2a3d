import os

import pytest
from helpers import ROOT
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from omni_pipeline import OmniError, Settings, load_settings
from omni_pipeline.backends.placing import place
from omni_pipeline.runtime.placement import format_cpus, parse_cpus
from omni_pipeline.settings.loading import VARIABLES, Choice, setting_names


def config(tmp_path, text, encoding="utf-8"):
    path = tmp_path / "config.toml"
    path.write_bytes(text.encode(encoding))
    return path


def test_flag_over_environment_over_file_over_default(tmp_path):
    file = config(tmp_path, "[stages.tts]\nqueue = 2\nthreads = 3")
    environ, flag = {"OMNI_TTS_QUEUE": "3"}, [Choice("stages.tts.queue", "4", "--tts-queue")]
    layers = [(None, [], {}), (file, [], {}), (file, [], environ), (file, flag, environ)]
    assert [load_settings(*each).stages.tts.queue for each in layers] == [16, 2, 3, 4]
    assert load_settings(*layers[-1]).stages.tts.threads == 3
    assert Settings().changed({"stages.tts.threads": 2}).stages.tts.queue == 16


def test_the_variable_for_one_half_of_token2wav_wins():
    stages = load_settings(
        environ={"OMNI_VOC_DEVICE": "CPU", "OMNI_T2W_DEVICE": "gpu:1", "OMNI_T2W_THREADS": "7"}
    ).stages
    assert [(each.device, each.threads) for each in (stages.flow, stages.vocoder)] == [("gpu:1", 7), ("cpu", 7)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[stages.tts]\nqeue = 2", r"unknown setting stages.tts.qeue \(did you mean stages.tts.queue"),
        ("[sampling]\ntop_p = 1.5", "sampling.top_p should be less than or equal to 1, not 1.5"),
        ("[sampling]\ntemperature = nan", "sampling.temperature"),
        ("seed = true", "seed should be a number"),
        ("device = 'tpu'", "device should be auto, cpu"),
        ("[stages.llm]\ncpus = '3-1'", "stages.llm.cpus should be a CPU list"),
        ("[stages.llm]\ncpus = '1'\nnuma_node = 0", "stages.llm should have cpus or numa_node, not both"),
        ("seed = 1\nSEED = 2", "seed is set twice"),
        ("version = 2", "needs a newer omni_pipeline"),
        ("seed = ", "not valid TOML"),
    ],
)
def test_a_bad_file_is_refused_by_name(tmp_path, text, cause):
    with pytest.raises(OmniError, match=cause):
        load_settings(config(tmp_path, text))


@pytest.mark.parametrize("bad", [{"device": "tpu"}, {"sampling": {"top_p": 1.5}}, {"contxt": 512}], ids=str)
def test_bad_settings_in_python_raise_pydantics_error(bad):
    with pytest.raises(ValidationError, match=next(iter(bad))):
        Settings(**bad)


def test_unknown_variables_get_one_warning(caplog):
    settings = load_settings(environ={"OMNI_TTS_QEUE": "1", "OMNI_KIT_ACCEPT_EULA": "YES", "OMNI_STEP_SIZE": "7"})
    assert settings == load_settings(environ={"OMNI_STEP_SIZE": "7"})
    (line,) = caplog.messages
    assert line.endswith("ignored: OMNI_KIT_ACCEPT_EULA, OMNI_TTS_QEUE (did you mean OMNI_TTS_QUEUE?)")


def test_a_bad_variable_is_refused_by_name():
    with pytest.raises(OmniError, match="OMNI_STEP_SIZE: step_size should be a valid integer"):
        load_settings(environ={"OMNI_STEP_SIZE": "ten"})


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_windows_saves_it(tmp_path, encoding):
    settings = load_settings(config(tmp_path, "Model = 'm.gguf'\r\n[Stages.TTS]\r\nQueue = 2\r\n", encoding))
    assert (settings.stages.tts.queue, settings.model) == (2, tmp_path / "m.gguf")


@given(
    st.sampled_from(setting_names()),
    st.one_of(st.integers(), st.floats(), st.text(), st.booleans(), st.lists(st.none())),
)
def test_any_value_is_taken_or_refused_by_name(name, value):
    try:
        load_settings(None, [Choice(name, value, "test")], {})
    except OmniError as error:
        assert str(error).startswith(f"test: {name} ")


def test_the_shipped_configs_load_and_every_setting_is_documented():
    files = list((ROOT / "configs").glob("*.toml"))
    assert files
    assert all(load_settings(file).model_fields_set for file in files)
    page = "".join(path.read_text() for path in (ROOT / "docs").glob("*.md"))
    assert [name for name in (*setting_names(), *VARIABLES) if f"`{name.split('.')[-1]}`" not in page] == []


@given(st.frozensets(st.integers(0, 300), min_size=1))
def test_cpu_lists_read_back(cpus):
    assert parse_cpus(format_cpus(cpus)) == cpus


@pytest.fixture
def host(tmp_path, monkeypatch):
    """Three nodes, of which this process may use half of one and all of another."""
    for node, cpus in enumerate(["0-23", "24-47", "48-71", ""]):
        folder = tmp_path / f"devices/system/node/node{node}"
        folder.mkdir(parents=True)
        (folder / "cpulist").write_text(cpus + "\n")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(12, 48)))

    def placed(**settings):
        placements = place(Settings(device="cpu").changed(settings), ["llm", "vocoder"], tmp_path)
        return [(each.cpus and format_cpus(each.cpus), each.threads) for each in placements.values()]

    return placed


def test_placement_on_a_host_with_several_nodes(host):
    assert host() == [("24-47", 16)] * 2
    assert host(numa_node="off", threads=5) == [(None, 5)] * 2
    assert host(numa_node=0, **{"stages.vocoder.cpus": "30-33"}) == [("12-23", 12), ("30-33", 4)]
    assert host(numa_node="off", **{"stages.vocoder.numa_node": 1}) == [(None, 16), ("24-47", 16)]
    with pytest.raises(OmniError, match=r"node 2 has none of the CPUs that this process may use \(12-47\)"):
        host(numa_node=2)


def test_a_containers_quota_limits_the_default_threads(host, tmp_path):
    (tmp_path / "fs/cgroup").mkdir(parents=True)
    (tmp_path / "fs/cgroup/cpu.max").write_text("400000 100000\n")
    assert host() == [("24-47", 4)] * 2
