"""What the speed rests on, shown without a clock."""

import re
import subprocess
import sys
import threading

import pytest
from helpers import ROOT, converse, quiet

from omni_pipeline import Settings, open_engine
from omni_pipeline.backends.builtin.flow import TorchFlow
from omni_pipeline.backends.builtin.hift import Hift


def test_the_flow_works_on_the_next_window_while_the_vocoder_has_this_one(tiny, monkeypatch):
    both, windows = threading.Barrier(2, timeout=120), {TorchFlow: 0, Hift: 0}

    def meet(kind, window):
        run = kind.run

        def waiting(self, *inputs):
            windows[kind] += 1
            if windows[kind] == window:
                both.wait()
            return run(self, *inputs)

        monkeypatch.setattr(kind, "run", waiting)

    with open_engine(Settings(model=tiny, vision=False, force_listen_count=0, stall_timeout=600)) as engine:
        meet(TorchFlow, 2)
        meet(Hift, 1)
        converse(engine, quiet(3))
    assert windows[TorchFlow] == windows[Hift] > 2


@pytest.mark.slow
def test_the_release_benchmark_gives_a_ratio_for_each_stage(tiny):
    command = [sys.executable, ROOT / "benchmarks/against_release.py", sys.executable, "-m", tiny]
    done = subprocess.run([*command, "--rounds", "1", "--interval", "0"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    rows = re.findall(r"^(\w+), ms +\d+ +\d+ +[0-9.]+ \([0-9.]+ to [0-9.]+\)$", done.stdout, re.M)
    assert rows == ["apm", "llm", "tts", "flow", "vocoder", "loading"]
    assert "the same in every run" in done.stdout


@pytest.mark.slow
def test_a_speaking_second_takes_few_launches_and_waits(tiny):
    command = [sys.executable, ROOT / "benchmarks/launches.py", tiny, "--rounds", "1"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    rows = {name: list(map(int, counts)) for name, *counts, _ in map(str.split, done.stdout.splitlines()[1:])}
    eager, launches, _ = rows.pop("total")
    assert launches <= 60 < eager
    waits = {"vpm": 1, "apm": 1, "llm": 8, "tts": 5, "flow": 1, "vocoder": 1}
    assert {name: counts[2] for name, counts in rows.items()} == waits
