"""What the speed rests on, shown without a clock."""

import subprocess
import sys
import threading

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


def test_each_step_waits_for_the_device_only_for_its_result(tiny):
    done = subprocess.run([sys.executable, ROOT / "benchmarks/launches.py", tiny], capture_output=True, text=True)
    rows = [line.split() for line in done.stdout.splitlines()[1:]]
    assert {name: waits for name, _, waits in rows} == dict.fromkeys(("VPM", "APM", "flow", "vocoder"), "1"), (
        done.stderr
    )
    assert all(int(launches) > 20 for _, launches, _ in rows)
