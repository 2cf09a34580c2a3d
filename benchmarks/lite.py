"""`lite` in real time: first audio, compute RTF, playback gaps and peak memory, over several runs of each input."""

from __future__ import annotations

import argparse
import sys
import tempfile
from functools import partial
from pathlib import Path
from statistics import median

from harness import Figures, interleave, run_duplex

from omni_pipeline.perf.analysis import analyse
from omni_pipeline.perf.reading import read_report


def measure(*flags: str) -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        run_duplex([sys.executable, "-m", "omni_pipeline.duplex", *flags], Path(folder))
        run = analyse(read_report(Path(folder)))
    if not run.playback or run.compute_rtf is None:
        sys.exit(f"{run.report.part('input')['name']} got no spoken answer")
    return {
        "first audio, worst turn, ms": max(turn.first_audio_ms or 0 for turn in run.turns),
        "compute RTF": run.compute_rtf,
        "playback gaps": run.playback.gaps,
        "peak memory, MB": run.report.own["peak_memory_mb"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recordings", type=Path, nargs="*", help="run in turn with the built-in question")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    ways = {"the built-in question": partial(measure)}
    for recording in args.recordings:
        ways[str(recording)] = partial(measure, "--input", str(recording.absolute()))
    for title, results in interleave(ways, args.rounds).items():
        print(title)
        for name in results[0]:
            values = [result[name] for result in results]
            print(f"  {name:28}{median(values):8.4g}  ({min(values):.4g} to {max(values):.4g})")


if __name__ == "__main__":
    main()
