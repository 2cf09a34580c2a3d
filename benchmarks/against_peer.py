"""Stage times of omni_pipeline beside llama.cpp-omni's, from interleaved runs on one seeded bundle.

The input is silence, on which a seeded bundle listens for three frames and then speaks for four.
Frames come far enough apart that the stages do not compete for the CPUs.
"""

from __future__ import annotations

import argparse
import json
import os
import shlex
import sys
import tempfile
import time
from collections import defaultdict
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from harness import RATE, Figures, interleave, median_of, ratio_of, run_duplex, write_wav
from PIL import Image

from omni_pipeline.minicpm.bundle import Bundle

FRAMES = 7
MEASURED = (5, 6)  # the turn's middle frames: whole seconds of speech, with no start or flush
STAGES = ("Encode", "Prefill", "Decode", "TTS", "Token2Wav")


def write_input(folder: Path, *, pictures: bool) -> list[str]:
    """Write the frames and a reference voice, and return the flags that name them."""
    rng = np.random.default_rng(0)
    voice = write_wav(folder / "voice.wav", rng.normal(0, 0.1, 6 * RATE))
    for index in range(FRAMES):
        write_wav(folder / f"frame_{index:04d}.wav", np.zeros(RATE))
        if pictures:
            Image.fromarray(rng.integers(0, 256, (960, 540, 3), np.uint8)).save(folder / f"frame_{index:04d}.jpg")
    return ["--ref-audio", voice, "--test", str(folder / "frame_"), str(FRAMES)]


def measure(command: list[str], environment: dict[str, str]) -> Figures:
    """One run's milliseconds for each second of speech, by stage; its first audio, start-up and memory."""
    with tempfile.TemporaryDirectory() as output:
        launched = time.time()
        peak_mb = run_duplex(command, Path(output), environment)
        timing = Path(output, "stage_timing.jsonl")
        records = [json.loads(line) for line in timing.read_text().splitlines()]
        last_record_ms = 1000 * (timing.stat().st_mtime - launched)
        report = json.loads(Path(output, "perf_report.json").read_bytes().decode(errors="replace"))
    frames = report["frames"]
    if len(frames) < FRAMES or not all(frame["ok"] for frame in frames):
        sys.exit(f"{command[0]} gave up on a frame: an unchanged perf-duplex waits only 30 s for each")
    times: defaultdict[str, list[float]] = defaultdict(list)
    for record in records:
        if record.get("cnt", record.get("src_cnt")) not in MEASURED:
            continue
        if record["event"] == "chunk":
            times["Encode"].append(max(record["vpm_ms"], record["apm_ms"]))
            times["Prefill"].append(record["llm_prefill_ms"])
            times["Decode"].append(record["cost_llm_ms"])
        elif record["event"] == "tts":
            times["TTS"].append(record["tts_ms"])
        elif record["event"] == "t2w":
            times["Token2Wav"].append(record["token2wav_ms"])
            times["seconds"].append(record["duration_ms"] / 1000)
    if not times["seconds"]:
        sys.exit(f"{command[0]} made no speech for frames {MEASURED}: use a seeded bundle, or a longer --interval")
    result = {stage: sum(times[stage]) / sum(times["seconds"]) for stage in STAGES}
    chunks = report["audio_chunks"]
    first = next(frame for frame in frames if frame["is_speak"])
    # The last record joins the report's clock to ours. The first frame is included, since it pays for a lazy start.
    conversation_ms = max(frames[-1]["t_done_ms"], chunks[-1]["t_complete_ms"]) - frames[0]["t_done_ms"]
    result |= {
        "Total": sum(result.values()),
        "First audio": chunks[0]["t_complete_ms"] - first["t_push_ms"],
        "Start-up": last_record_ms - conversation_ms,
        "Peak MB": peak_mb,
    }
    if "spans" in report:
        result["own"] = median(own_cost_ms(report["spans"], frame) for frame in MEASURED)
        result["positions"] = frames[MEASURED[0]]["n_past_after"] - frames[MEASURED[0] - 1]["n_past_after"]
    print({name: round(value) for name, value in result.items()}, file=sys.stderr)
    return result


def own_cost_ms(spans: list[list[Any]], frame: int) -> float:
    """The time between a frame's being due and its last work in which no stage was computing for it."""
    reached = next(start for stage, _, number, start, *_ in spans if (stage, number) == ("input", frame))
    idle = 0.0
    for start, end in sorted(span[3:5] for span in spans if span[1:3] == ["compute", frame]):
        idle += max(start - reached, 0)
        reached = max(reached, end)
    return idle


def print_table(runs: dict[str, list[Figures]], args: argparse.Namespace) -> None:
    from limits import least_ms, measure_machine  # torch would count toward the memory of a process that we start

    ours = runs["ours"]
    machine = measure_machine(int(args.threads))
    limits = least_ms(Bundle(args.model), machine, ours[0]["positions"], pictures=args.pictures)
    ratio_title = "   peer / ours (range)" if "peer" in runs else ""
    print(f"{'':12}{''.join(f'{engine:>8}' for engine in runs)}{ratio_title}   our share of the limit")
    for row in (*STAGES, "Total", "First audio", "Start-up", "Peak MB"):
        line = f"{row:12}" + "".join(f"{median_of(row, each):8.0f}" for each in runs.values())
        if "peer" in runs:
            line += f"   {ratio_of(row, runs['peer'], ours)}"
        if row in limits:
            least, kind = limits[row]
            line += f"   {least / median_of(row, ours):.0%} of {kind}"
        print(line)
    print(f"the orchestrator's own cost: {median_of('own', ours):.1f} ms a frame")
    print(f"this machine: {machine.flops / 1e9:.0f} GFLOP/s, {machine.bandwidth / 1e9:.1f} GB/s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="the LLM file of a seeded bundle")
    parser.add_argument("--peer", type=Path, help="a built llama-omni-perf-duplex; without it, ours runs alone")
    parser.add_argument("--pictures", action="store_true", help="a new 540x960 picture with every frame")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", default=str(len(os.sched_getaffinity(0))))
    parser.add_argument("--interval", type=int, nargs=2, metavar=("OURS", "PEER"), help="ms between frames")
    parser.add_argument("--ours", type=shlex.split, default=[], metavar="FLAGS", help="more flags for our side")
    args = parser.parse_args()
    ours_ms, peer_ms = args.interval or ((17000, 25000) if args.pictures else (4000, 9500))

    with tempfile.TemporaryDirectory() as folder:
        source = write_input(Path(folder), pictures=args.pictures)
        shared = ["-m", str(args.model.resolve()), *source, "--stream-interval"]
        ours = [sys.executable, "-m", "omni_pipeline.duplex", "--device", "cpu", "-t", args.threads, *args.ours]
        engines = {"ours": partial(measure, [*ours, *shared, str(ours_ms)], {})}
        if args.peer:
            fair = {"OMP_THREAD_LIMIT": args.threads, "OMNI_T2W_THREADS": args.threads, "OMNI_T2W_DEVICE": "cpu"}
            engines["peer"] = partial(measure, [str(args.peer.resolve()), *shared, str(peer_ms)], fair)
        runs = interleave(engines, args.rounds)
    print_table(runs, args)
    for (engine, results), interval in zip(runs.items(), (ours_ms, peer_ms), strict=False):
        if late := sum(run["Total"] > interval for run in results):
            print(f"warning: in {late} rounds of {engine} the stages competed; raise --interval")


if __name__ == "__main__":
    main()
