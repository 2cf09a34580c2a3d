import itertools
import os
import re
import subprocess
import sys
import threading
import tomllib
from types import SimpleNamespace

import pytest
from helpers import ROOT
from reports import changed, own_report, save

from omni_pipeline import OmniError, Settings, load_settings
from omni_pipeline.commands import tune
from omni_pipeline.commands.tune import budget
from omni_pipeline.commands.tune.candidates import candidates
from omni_pipeline.commands.tune.search import Search
from omni_pipeline.commands.tune.trial import Trial, as_toml, run_trial
from omni_pipeline.perf.analysis import analyse
from omni_pipeline.perf.reading import read_report

QUEUE, THREADS = {"stages.tts.queue": 16}, {"stages.flow.threads": 8}


@pytest.fixture
def trial(tmp_path):
    def make(output="same", values=(), states="...SSSS..", **costs):
        report = save(tmp_path / "report.json", changed(own_report(states, **costs), dict(values)))
        return Trial(analyse(read_report(report)), (output, ""))

    return make


def searched(measure, *changes):
    search = Search(measure, lambda _: list(changes), repeats=3)
    return search, list(search.steps())


def test_a_gain_is_kept_after_alternating_repeats(trial):
    asked = []

    def measure(change):
        asked.append(change)
        return trial(tts=200 if "stages.tts.queue" in change else 400)

    search, _ = searched(measure, QUEUE, THREADS)
    assert search.best == QUEUE
    assert search.lag_ratio == 807 / 1007
    assert asked == [{}, {}, QUEUE, *[{}, QUEUE] * 3, QUEUE | THREADS]


def test_a_lucky_run_is_not_kept(trial):
    times = iter([400, 400, 200, 400, 200, 300, 450, 500, 350])
    search, lines = searched(lambda _: trial(tts=next(times)), QUEUE)
    assert search.best == {}
    assert "noise" in lines[-1]


@pytest.mark.parametrize("honest_runs", [0, 3])
def test_a_faster_setting_that_alters_the_output_even_once_is_not_kept(trial, honest_runs):
    outputs = iter(["same"] * honest_runs + ["other"])
    search, lines = searched(lambda change: trial(next(outputs), tts=10) if change else trial(), THREADS)
    assert search.best == {}
    assert "alter the output" in lines[-1]


def test_where_output_varies_by_itself_no_thread_count_changes(trial):
    outputs, node = itertools.count(), {"numa_node": 1}

    def measure(change):
        smaller_node = {"omni_pipeline.stages.flow.threads": 2} if "numa_node" in change else {}
        return trial(next(outputs), smaller_node, tts=800 - 200 * len(change))

    assert searched(measure, THREADS, node, QUEUE)[0].best == QUEUE


def test_a_setting_that_fails_does_not_end_the_search(trial):
    def measure(change):
        if change == THREADS:
            raise OmniError("out of memory")
        return trial(tts=100 if change else 400)

    search, lines = searched(measure, THREADS, QUEUE)
    assert (search.best, lines[1]) == (QUEUE, "stages.flow.threads=8: failed: out of memory")


def test_candidates_cover_queues_threads_and_nodes_and_nothing_else(trial):
    values = {"omni_pipeline.stages.tts.queue": 1, "omni_pipeline.stages.llm.device": "npu:0"}
    analysis, nodes = trial(values=values, vocoder=900).analysis, {0: frozenset(range(4)), 1: frozenset(range(4, 8))}
    changes = candidates(analysis, nodes, cpus=6)
    pairs = [pair for change in changes for pair in change.items()]
    assert {name.rpartition(".")[2] for name, _ in pairs} == {"queue", "threads", "numa_node"}
    assert changes[0] == QUEUE
    assert {("numa_node", 1), ("numa_node", "off"), ("stages.vocoder.numa_node", 1)} <= set(pairs)
    assert {value for name, value in pairs if name == "stages.vocoder.threads"} == {2, 6}
    assert "stages.llm.threads" not in dict(pairs)
    assert all(Settings().changed(change) != Settings() or change == QUEUE for change in changes)
    assert not any("numa" in name for change in candidates(analysis, {0: nodes[0]}, 4) for name in change)


def test_a_written_config_reads_back_the_same_from_any_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    values = {"system_prompt": '你 "a"\\\n\x7f😀', "sampling.top_p": 1e-5, "speech": False, "numa_node": "off"}
    settings = Settings().changed(values | {"model": "m.gguf", "stages.flow.cpus": "0-1"})
    config = save(tmp_path / "elsewhere/tuned.toml", as_toml(settings))
    assert load_settings(config) == settings.changed({"model": tmp_path / "m.gguf"})


def test_the_command_keeps_what_it_found_when_the_budget_ends(cli, trial, tmp_path, monkeypatch):
    timeouts = []

    def run(settings, flags, timeout_s):
        timeouts.append(timeout_s)
        if len(timeouts) == 9:
            raise subprocess.TimeoutExpired("duplex", timeout_s)
        depth = settings.stages.tts.queue
        return trial(values={"omni_pipeline.stages.tts.queue": depth}, tts=200 if depth == 16 else 700)

    monkeypatch.setattr(tune, "run_trial", run)
    monkeypatch.setenv("OMNI_TTS_QUEUE", "1")
    code, text, (warning,) = cli("tune", "-o", tmp_path / "a.toml", "--seed", 7, "--repeats", 2, "--budget", 50)
    assert code == 0
    assert tomllib.loads((tmp_path / "a.toml").read_text()) == {
        "version": 1,
        "seed": 7,
        "stages": {"tts": {"queue": 16}},
    }
    assert "untried" in text
    assert "OMNI_TTS_QUEUE" in warning
    assert sorted([50, *timeouts], reverse=True) == [50, *timeouts]


@pytest.fixture
def slow_runs(trial, monkeypatch):
    """Each run takes 20 s of a clock that the test owns. The list holds the runs' settings."""
    runs = []

    def run(settings, flags, timeout_s):
        assert timeout_s >= 20, "a run was begun that could not finish"
        runs.append(settings)
        return trial()

    monkeypatch.setattr(tune, "run_trial", run)
    monkeypatch.setattr(budget, "monotonic", lambda: 20 * len(runs))
    return runs


def test_a_budget_that_is_too_small_is_refused_after_one_run_with_one_that_works(cli, refused, slow_runs, tmp_path):
    words = ("tune", "-o", tmp_path / "a.toml", "--budget")
    least, whole = re.findall(r"(?:--budget|about) (\d+)", refused(*words, 60))
    assert (least, len(slow_runs), (tmp_path / "a.toml").exists()) == ("225", 1, False)
    code, text, _ = cli(*words, least)
    assert (code, "tried 3 changes" in text, f"--budget {whole} tries all" in text) == (0, True, True)
    assert "untried" not in cli(*words, whole)[1]


def test_a_first_run_that_outlasts_its_share_is_told_of_before_it_ends(cli, trial, tmp_path, monkeypatch):
    told = threading.Event()
    monkeypatch.setattr(budget, "print", lambda text, flush: "too small" in text and told.set(), raising=False)
    monkeypatch.setattr(tune, "run_trial", lambda *_: told.wait(60) and trial())
    assert cli("tune", "-o", tmp_path / "a.toml", "--budget", 1)[0] == 1
    assert told.is_set()


def test_a_budget_that_was_called_too_small_is_refused_however_late_its_run_begins(cli, trial, tmp_path, monkeypatch):
    now = [0.0]

    class Alarm:
        """It goes off before the thread that set it runs again."""

        def __init__(self, seconds, *_):
            self.seconds = seconds

        def start(self):
            now[0] += 1.01 * self.seconds

        def cancel(self):
            pass

    monkeypatch.setattr(budget, "threading", SimpleNamespace(Timer=Alarm))
    monkeypatch.setattr(budget, "monotonic", lambda: now[0])
    monkeypatch.setattr(tune, "run_trial", lambda *_: trial())
    assert cli("tune", "-o", tmp_path / "a.toml", "--budget", 90)[0] == 1


def test_an_earlier_config_is_kept_with_its_edits(cli, slow_runs, tmp_path):
    config = tmp_path / "a.toml"
    assert cli("tune", "-o", config)[0] == 0
    edited = config.read_text() + "seed = 9\n"
    config.write_text(edited)
    assert f"moved to {tmp_path / 'a.1.toml'}" in cli("tune", "-o", config)[1]
    assert ((tmp_path / "a.1.toml").read_text(), "seed" in config.read_text()) == (edited, False)
    assert not (tmp_path / "a.2.toml").exists()


def test_what_cannot_be_tuned_is_refused(refused, trial, tmp_path, monkeypatch):
    os.mkfifo(tmp_path / "pipe")
    for stream in ("-", tmp_path / "pipe"):
        assert "must be a plain file" in refused("tune", "--input", stream)
    mine, new = save(tmp_path / "mine.toml", "seed = 1"), tmp_path / "new.toml"
    assert "overwritten" in refused("tune", "-o", mine)
    assert "--repeats" in refused("tune", "-o", new, "--repeats", 1)
    assert "--budget" in refused("tune", "-o", new, "--budget", 0)
    assert "absent.wav" in refused("tune", "-o", new, "--input", tmp_path / "absent.wav")
    monkeypatch.setattr(tune, "run_trial", lambda *_: trial(states="...."))
    assert "never speaks" in refused("tune", "-o", new)
    assert (mine.read_text(), new.exists()) == ("seed = 1", False)


@pytest.mark.slow
def test_real_trials_take_their_settings_over_the_variables_and_show_a_change_of_output(tiny, question, monkeypatch):
    monkeypatch.setenv("OMNI_TTS_QUEUE", "5")
    flags = ["--input", str(question), "--stream-interval", "0"]
    settings = Settings(model=tiny, threads=1).changed({"stages.tts.queue": 1})
    first, second = (run_trial(settings.changed({"seed": seed}), flags) for seed in (1, 2))
    assert first.analysis.report.part("stages")["tts"]["queue"] == 1
    assert first.lag_ms > 0
    assert first.output != second.output


@pytest.mark.slow
def test_the_queue_benchmark_runs(tiny):
    command = [sys.executable, ROOT / "benchmarks/queue_depth.py", "-m", tiny, "--frames", "7", "--rounds", "1"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "the same in every run" in done.stdout
    assert "Decision P50" in done.stdout
