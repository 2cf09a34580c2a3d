"""Stage times of this checkout beside another checkout's, from interleaved runs of `duplex` on the CPU.

MiniCPM-o runs on a seeded bundle, with the input of against_peer.py. `lite` answers its built-in question in real time.
A ratio above 1 means that this checkout takes more. A range that includes 1 shows no difference.
"""

from __future__ import annotations

import argparse
import os
import shlex
import sys
import tempfile
from functools import partial
from pathlib import Path

from against_peer import write_input
from harness import Figures, interleave, median_of, ratio_of, run_duplex

from omni_pipeline.perf.analysis import analyse
from omni_pipeline.perf.reading import read_report


def measure(python: str, flags: list[str]) -> tuple[Figures, str]:
    """One run's figures, and the hash of its speech."""
    with tempfile.TemporaryDirectory() as output:
        # With -E, a PYTHONPATH cannot give both sides the same code.
        run_duplex([python, "-E", "-m", "omni_pipeline.duplex", *flags], Path(output))
        run = analyse(read_report(Path(output)))
    if run.first_audio.p50_ms is None:
        sys.exit(f"{python} made no speech: use a seeded bundle")
    figures = {f"{name}, ms": stage.compute_ms for name, stage in run.stages.items()}
    figures["all stages, ms"] = sum(figures.values())
    figures["first audio, ms"] = run.first_audio.p50_ms
    figures["loading, ms"] = 1000 * run.report.own["load_s"]
    figures["peak memory, MB"] = run.report.own["peak_memory_mb"]
    return figures, run.report.own["speech_sha256"]


def compare(title: str, flags: list[str], args: argparse.Namespace) -> None:
    flags = [*flags, "--device", "cpu", "-t", args.threads, *args.flags]
    # Not resolved: a virtual environment's Python is a link, and the link's place selects the packages.
    pythons = {"this": sys.executable, "other": str(args.python.absolute())}
    runs = interleave({side: partial(measure, python, flags) for side, python in pythons.items()}, args.rounds)
    this = [figures for figures, _ in runs["this"]]
    other = [figures for figures, _ in runs["other"]]
    print(f"{title:18}{'this':>9}{'other':>9}   this / other (range)")
    for row in this[0] | other[0]:
        if row in this[0] and row in other[0]:
            print(f"{row:18}{median_of(row, this):9.0f}{median_of(row, other):9.0f}   {ratio_of(row, this, other)}")
        else:
            print(f"{row:18}only one side has this stage")
    hashes = {speech for side in runs.values() for _, speech in side}
    print("speech:", "the same in every run" if len(hashes) == 1 else "DIFFERENT between runs", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", type=Path, help="the other checkout's Python, such as ../release/.venv/bin/python")
    parser.add_argument("-m", "--model", type=Path, help="run MiniCPM-o on this seeded bundle")
    parser.add_argument("--lite", action="store_true", help="run lite")
    parser.add_argument("--pictures", action="store_true", help="for MiniCPM-o, a new picture with every frame")
    parser.add_argument("--interval", default="4000", metavar="MS", help="between MiniCPM-o's frames (default: 4000)")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", default=str(len(os.sched_getaffinity(0))))
    parser.add_argument("--flags", type=shlex.split, default=[], help="more flags, for both sides")
    args = parser.parse_args()
    if not args.model and not args.lite:
        parser.error("name what to run: -m BUNDLE, --lite or both")
    if not args.python.is_file() or args.rounds < 1:
        parser.error("python should be a file, and --rounds 1 or more")
    if args.model:
        with tempfile.TemporaryDirectory() as folder:
            source = write_input(Path(folder), pictures=args.pictures)
            compare("MiniCPM-o", ["-m", str(args.model.absolute()), *source, "--stream-interval", args.interval], args)
    if args.lite:
        compare("lite", [], args)


if __name__ == "__main__":
    main()
