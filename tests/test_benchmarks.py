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
def test_each_step_waits_for_the_device_only_for_its_result(tiny):
    done = subprocess.run([sys.executable, ROOT / "benchmarks/launches.py", tiny], capture_output=True, text=True)
    rows = [line.split() for line in done.stdout.splitlines()[1:]]
    assert {name: waits for name, _, waits in rows} == dict.fromkeys(("VPM", "APM", "flow", "vocoder"), "1"), (
        done.stderr
    )
    assert all(int(launches) > 20 for _, launches, _ in rows)
