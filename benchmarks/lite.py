"""`lite` in real time: first audio, compute RTF, playback gaps and peak memory, over several runs of each input."""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import median

from omni_pipeline.perf.analysis import analyse
from omni_pipeline.perf.reading import read_report


def measure(recording: Path | None) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        source = ["--input", str(recording)] if recording else []
        command = [sys.executable, "-m", "omni_pipeline.duplex", *source, "-o", folder]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        report = Path(folder, "perf_report.json")
        figures, run = analyse(read_report(report)), json.loads(report.read_bytes())["omni_pipeline"]
    if not figures.playback or figures.compute_rtf is None:
        sys.exit(f"{recording} got no spoken answer")
    return {
        "first audio, worst turn, ms": max(turn.first_audio_ms or 0 for turn in figures.turns),
        "compute RTF": figures.compute_rtf,
        "playback gaps": figures.playback.gaps,
        "peak memory, MB": run["peak_memory_mb"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recordings", type=Path, nargs="*", help="run in turn with the built-in question")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    runs = defaultdict(list)
    for _ in range(args.rounds):
        for recording in (None, *args.recordings):
            runs[recording].append(measure(recording))
    for recording, results in runs.items():
        print(recording or "the built-in question")
        for name in results[0]:
            values = [result[name] for result in results]
            print(f"  {name:28}{median(values):8.4g}  ({min(values):.4g} to {max(values):.4g})")


if __name__ == "__main__":
    main()
