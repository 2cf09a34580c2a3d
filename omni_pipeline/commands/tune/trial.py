"""One run of `duplex`, in a process of its own: pinning and a device's contexts last as long as a process."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from omni_pipeline import OmniError, Settings
from omni_pipeline.perf.analysis import Analysis, analyse
from omni_pipeline.perf.reading import read_report
from omni_pipeline.recorder.destination import TRANSCRIPT_NAME
from omni_pipeline.settings.loading import VARIABLES, flatten
from omni_pipeline.settings.schema import CONFIG_VERSION


class Trial(NamedTuple):
    analysis: Analysis
    output: tuple[str, str]  # the hash of its speech, and its transcript

    @property
    def lag_ms(self) -> float:
        """From a frame being due: the mean time to its decision, plus the mean time to its speech.

        The pooled RTF would not do, since it cannot see queues. Unpaced frames are all due at the start.
        """
        report = self.analysis.report
        due = {} if report.unpaced else {frame.number: frame.push or 0 for frame in report.frames}
        decisions = [(frame.done or 0) - due.get(frame.number, 0) for frame in report.frames]
        speech = [chunk.complete - due.get(chunk.source or 0, 0) for chunk in report.chunks]
        return sum(fmean(times) for times in (decisions, speech) if times)


def run_trial(settings: Settings, flags: Sequence[str], timeout_s: float | None = None) -> Trial:
    """Run `duplex` on the input that `flags` name. One that takes too long is ended, and raises `TimeoutExpired`."""
    # The settings hold what these variables said, and the variables would override the file.
    environment = {name: value for name, value in os.environ.items() if name not in VARIABLES}
    with tempfile.TemporaryDirectory(prefix="omni-trial-") as name:
        config = Path(name, "settings.toml")
        config.write_text(as_toml(settings), encoding="utf-8")
        command = [sys.executable, "-m", "omni_pipeline.duplex", "--config", str(config), "-o", name, *flags]
        done = subprocess.run(
            command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, timeout=timeout_s, check=False
        )
        if done.returncode:
            lines = done.stderr.decode(errors="replace").strip().splitlines()
            said = lines[-1].removeprefix("error: ") if lines else ""
            raise OmniError(said if done.returncode == 1 else f"duplex ended with code {done.returncode}. {said}")
        report = read_report(Path(name))
        transcript = Path(name, TRANSCRIPT_NAME).read_text(encoding="utf-8")
        return Trial(analyse(report), (report.own["speech_sha256"], transcript))


def as_toml(settings: Settings) -> str:
    """The settings that were chosen, with paths that hold wherever the file is put."""
    chosen = dict(flatten(settings.model_dump(exclude_unset=True, exclude_none=True)))
    lines = []
    for name, value in ({"version": CONFIG_VERSION} | chosen).items():
        # JSON's scalars are TOML's, but for the one control character that JSON leaves bare.
        text = json.dumps(str(value.absolute()) if isinstance(value, Path) else value, ensure_ascii=False)
        lines.append(f"{name} = {text}\n".replace("\x7f", "\\u007f"))
    return "".join(lines)
