"""Many conversations on one engine beside one, and beside llama.cpp-omni, from interleaved runs on a seeded bundle.

Every conversation gets silence as fast as it takes it, and speaks its script: four seconds. llama.cpp-omni takes
conversations one after another, so its rate for any number is its rate for one.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import resource
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import fmean
from unittest.mock import patch

import numpy as np
from against_peer import write_input
from harness import RATE, Figures, interleave, median_of, ratio_of, run_duplex

from omni_pipeline import Conversation, Engine, Frame, Options, Settings, Speech, open_engine
from omni_pipeline.llm.decoder import Feed
from omni_pipeline.runtime import worker
from omni_pipeline.runtime.batch import Call, answer_calls
from omni_pipeline.runtime.task import Task

SPEAKING_FRAMES = 4
RATE_ROW, MEMORY_ROW = "speech s / 1000 s", "peak MB"


def converse(conversation: Conversation, frames: int) -> float:
    """Return the seconds of speech."""
    with conversation:
        conversation.play([Frame(np.zeros(frames * RATE, np.float32))], 0, finish_reply=False)
        return sum(len(event.samples) / event.rate for event in conversation.events() if isinstance(event, Speech))


def speech_rate(engine: Engine, frames: int) -> float:
    """Seconds of speech in 1000 s, with every seat taken."""
    seats = engine.settings.conversations
    conversations = [engine.start(options=Options(settings={"seed": seed})) for seed in range(seats)]
    began = time.perf_counter()
    with ThreadPoolExecutor(seats) as pool:
        speech_s = sum(pool.map(partial(converse, frames=frames), conversations))
    return 1000 * speech_s / (time.perf_counter() - began)


def step_costs(engine: Engine) -> Figures:
    """Milliseconds for one conversation's share of each kind of step, with one module computing at a time."""
    spent: defaultdict[str, list[float]] = defaultdict(list)
    cpus = threading.Lock()
    advance = Task.advance

    def timed(calls: Sequence[Call]) -> None:
        name = threading.current_thread().name.removeprefix("omni-")
        if name == "llm":
            tokens = [call for call in calls if isinstance(call.item, Feed) and len(call.item.positions) == 1]
            name = "decode" if len(tokens) == len(calls) else "prefill"
        with cpus:
            began = time.perf_counter()
            answer_calls(calls)
            spent[f"{name} ms"] += [1000 * (time.perf_counter() - began) / len(calls)] * len(calls)

    def in_turn(task: Task) -> Call | None:
        with cpus:
            return advance(task)

    with patch.object(worker, "answer_calls", timed), patch.object(Task, "advance", in_turn):
        speech_rate(engine, frames=1)
    return {name: fmean(costs) for name, costs in spent.items()}


def measure(settings: Settings) -> Figures:
    with open_engine(settings) as engine:
        figures = {RATE_ROW: speech_rate(engine, SPEAKING_FRAMES)} | step_costs(engine)
    return figures | {MEMORY_ROW: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6}


def in_new_process(settings: Settings) -> Figures:
    with multiprocessing.get_context("spawn").Pool(1) as process:
        return process.apply(measure, [settings])


def measure_peer(program: Path, model: Path, threads: int) -> Figures:
    """Its clock starts when its listening frames are done, so that it is timed on the same four frames."""
    fair = {"OMP_THREAD_LIMIT": str(threads), "OMNI_T2W_THREADS": str(threads), "OMNI_T2W_DEVICE": "cpu"}
    with tempfile.TemporaryDirectory() as folder:
        source = write_input(Path(folder), pictures=False)
        command = [str(program.resolve()), "-m", str(model.resolve()), *source, "--stream-interval", "0"]
        peak_mb = run_duplex(command, Path(folder), fair)
        report = json.loads(Path(folder, "perf_report.json").read_bytes().decode(errors="replace"))
    chunks = report["audio_chunks"]
    began_ms = report["frames"][-SPEAKING_FRAMES - 1]["t_done_ms"]
    speech_s = sum(chunk["duration_s"] for chunk in chunks)
    return {RATE_ROW: 1e6 * speech_s / (chunks[-1]["t_complete_ms"] - began_ms), MEMORY_ROW: peak_mb}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="the LLM file of a seeded bundle")
    parser.add_argument("--conversations", type=int, default=8)
    parser.add_argument("--peer", type=Path, help="a built llama-omni-perf-duplex")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--backend", default="builtin")
    args = parser.parse_args()
    one = Settings(
        model=args.model, backend=args.backend, device="cpu", threads=args.threads, vision=False, force_listen_count=0
    )
    many = one.changed({"conversations": args.conversations})
    ways = {"one": partial(in_new_process, one), "many": partial(in_new_process, many)}
    if args.peer:
        ways["peer"] = partial(measure_peer, args.peer, args.model, args.threads)
    runs = interleave(ways, args.rounds)
    print(f"{'':18}{'1':>8}{args.conversations:8}   many / one (range)")
    for row in runs["one"][0]:
        medians = f"{median_of(row, runs['one']):8.1f}{median_of(row, runs['many']):8.1f}"
        print(f"{row:18}{medians}   {ratio_of(row, runs['many'], runs['one'])}")
    for row in (RATE_ROW, MEMORY_ROW) if args.peer else ():
        ratios = [f"{name} / peer {ratio_of(row, runs[name], runs['peer'])}" for name in ("one", "many")]
        print(f"peer's {row}: {median_of(row, runs['peer']):.0f}; {'; '.join(ratios)}")


if __name__ == "__main__":
    main()
