"""The LLM's decision latency with the TTS queue at depth 1 and at depth 16, from interleaved runs of real stages.

The input is silence, on which a seeded bundle speaks for four frames of every five. Frames are paced so that the TTS
is the slower stage on any host: its work on one frame takes `--overrun` times the time between two.
"""

from __future__ import annotations

import argparse
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
from harness import RATE, Figures, interleave, median_of, ratio_of, write_wav

from omni_pipeline import OmniError, Settings
from omni_pipeline.commands.tune.trial import Trial, run_trial
from omni_pipeline.conformance.seeded import SIZES, bundle_files
from omni_pipeline.minicpm.bundle import LLM_FILE

DEPTHS = (1, 16)
# The two stages in question keep their real width, and the TTS its real depth. The others are small, so that two
# CPUs are enough for the queue, and not the fight for CPUs, to decide the result.
SIZE = replace(SIZES["tiny"], llm=SIZES["bench"].llm, tts=SIZES["bench"].tts)


def figures(trial: Trial) -> Figures:
    run = trial.analysis
    if not run.upstream or not run.pooled:
        raise OmniError("the model made no speech: use a seeded bundle, or more --frames")
    return {
        "Decision P50, ms": run.upstream.llm_p50_ms or 0,
        "Decision P95, ms": run.upstream.llm_p95_ms or 0,
        "LLM blocked, ms/frame": (run.stages["llm"].blocked_ms or 0) / run.frames.done,
        "LLM compute, ms/frame": 1000 * run.stages["llm"].load,
        "TTS compute, ms/frame": median(run.stages["tts"].frame_ms),
        "First audio P50, ms": run.first_audio.p50_ms or 0,
        "Pooled RTF": run.pooled.rtf,
    }


def measure(args: argparse.Namespace, folder: Path) -> list[list[Figures]]:
    if not args.model:
        for name, file in bundle_files(SIZE, seed=1):
            file.write(folder / name, seed=1)
    settings = Settings(model=args.model or folder / LLM_FILE, threads=args.threads)

    def run(depth: int, frames: int, interval_ms: int) -> Trial:
        silence = write_wav(folder / "silence.wav", np.zeros(RATE * frames))
        flags = ["--input", silence, "--stream-interval", str(interval_ms)]
        return run_trial(settings.changed({"stages.tts.queue": depth}), flags)

    probe = figures(run(depth=1, frames=7, interval_ms=0))
    interval_ms = round(probe["TTS compute, ms/frame"] / args.overrun)
    print(f"{args.frames} frames, one every {interval_ms} ms")
    if probe["TTS compute, ms/frame"] <= probe["LLM compute, ms/frame"]:
        print("warning: with this model the LLM is slower than the TTS, so expect little of the queue")
    ways = {f"depth {depth}": partial(run, depth, args.frames, interval_ms) for depth in DEPTHS}
    runs = interleave(ways, args.rounds)
    outputs = {trial.output for trials in runs.values() for trial in trials}
    print("speech and text:", "the same in every run" if len(outputs) == 1 else "DIFFERENT between runs")
    return [[figures(trial) for trial in trials] for trials in runs.values()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-m", "--model", type=Path, help="default: a seeded bundle of 1.3 GB, made for the run")
    parser.add_argument("--frames", type=int, default=17)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=1, help="of each stage (default: 1)")
    parser.add_argument("--overrun", type=float, default=1.3, help="the TTS's time for a frame over the interval")
    args = parser.parse_args()
    if min(args.frames, args.rounds, args.threads, args.overrun) <= 0:
        parser.error("--frames, --rounds, --threads and --overrun should be above 0")
    try:
        with tempfile.TemporaryDirectory() as folder:
            shallow, deep = measure(args, Path(folder))
    except OmniError as error:
        sys.exit(f"error: {error}")

    print(f"{'':24}{'depth 1':>9}{'depth 16':>10}   depth 1 / depth 16 (range)")
    for row in shallow[0]:
        digits = 0 if "ms" in row else 2
        medians = "".join(f"{median_of(row, runs):10.{digits}f}" for runs in (shallow, deep))
        print(f"{row:23}{medians}   {ratio_of(row, shallow, deep)}")


if __name__ == "__main__":
    main()
