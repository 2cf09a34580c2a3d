"""Long runs: is a process the same at its end as near its start?

`window` runs a seeded bundle for 36 frames and for 360 in a context of 1024. `lite` runs an hour of questions.
`server` holds 200 conversations with one server, and `seats` has twelve clients come and go on eight seats.
The exit code is 1 if a reply is lost or something grows.
"""

from __future__ import annotations

import argparse
import base64
import json
import os
import random
import re
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import httpx
import numpy as np
import psutil
import soundfile
import soxr
from harness import RATE, started, url_when_ready
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

import omni_pipeline

PERIOD_S = 36  # between replies
MOST_GROWTH = 0.05
PARTS = 5
SEATS = 8
CLIENTS = 12
READING_S = 0.5
QUESTION = Path(omni_pipeline.__file__).parent / "assets/question.wav"
SILENCE = np.zeros(RATE, np.float32)


class Reading(NamedTuple):
    done: float  # seconds of input, or conversations
    clock_s: float
    memory_mb: float
    threads: int
    descriptors: int


def read_process(pid: int, done: float) -> Reading:
    process = psutil.Process(pid)
    return Reading(done, time.perf_counter(), process.memory_info().rss / 1e6, process.num_threads(), process.num_fds())


def trend(readings: list[Reading], unit: str, slack: int = 2) -> Iterator[str]:
    """Print each part's medians, and yield what has grown from the second part to the last."""
    parts = np.array_split(np.array(readings), PARTS)
    print(f"{unit + 's':>14}{'MB':>8}{'threads':>9}{'descriptors':>13}{'ms each':>9}")
    medians = [Reading(*np.median(part, axis=0)) for part in parts]
    edges = [readings[0], *(Reading(*part[-1]) for part in parts)]
    for (first, last), each in zip(pairwise(edges), medians, strict=True):
        ms = 1000 * (last.clock_s - first.clock_s) / max(last.done - first.done, 1)
        print(f"{last.done:14.0f}{each.memory_mb:8.0f}{each.threads:9.0f}{each.descriptors:13.0f}{ms:9.0f}", flush=True)
    early, late = medians[1], medians[-1]  # the first part fills the context and the pools
    for name, most in (("memory_mb", MOST_GROWTH * early.memory_mb), ("threads", slack), ("descriptors", slack)):
        if getattr(late, name) > getattr(early, name) + most:
            yield f"{name} grew from {getattr(early, name):.0f} to {getattr(late, name):.0f}"


def duplex(folder: Path, sounds: Iterable[np.ndarray], *flags: object) -> tuple[list[Reading], float, list[str]]:
    """Readings at each line of progress, the process's peak memory in MB, and its replies."""
    with soundfile.SoundFile(folder / "in.wav", "w", RATE, 1) as file:
        for sound in sounds:
            file.write(sound)
    readings = []
    with started(folder, "duplex", "--input", "in.wav", "--stream-interval", 0, "-c", 1024, *flags) as process:
        for line in process.stdout or ():
            if progress := re.match(r" *([0-9.]+) s ", line):
                readings.append(read_process(process.pid, float(progress[1])))
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("duplex failed")
    replies = re.findall("^assistant: (.*)", (folder / "output/transcript.txt").read_text(), re.M)
    return readings, usage.ru_maxrss * 1024 / 1e6, replies


def window(folder: Path, args: argparse.Namespace) -> Iterator[str]:
    """A seeded model listens to noise, and says its line in five seconds of silence."""
    period = np.random.default_rng(0).normal(0, 0.1, PERIOD_S * RATE)
    period[-6 * RATE : -RATE] = 0
    peaks = []
    kinds = Counter[tuple[str, int]]()
    for count in (1, args.frames // PERIOD_S):
        readings, peak, replies = duplex(folder, [period] * count, "-m", args.model.resolve())
        report = json.loads((folder / "output/perf_report.json").read_bytes())
        samples = Counter[int]()
        for chunk in report["audio_chunks"]:
            samples[chunk["audio_turn_id"]] += chunk["n_samples"]
        kinds.update((text, samples[turn]) for turn, text in enumerate(replies))
        slides = sum(b["n_past_after"] < a["n_past_after"] for a, b in pairwise(report["frames"]))
        print(f"{count * PERIOD_S} frames: peak {peak:.0f} MB, {slides} slides, {len(replies)} of {count} replies")
        peaks.append(peak)
        if len(replies) != count:
            yield "a reply is missing"
    print(*(f"{count} times, {samples} samples: {text}" for (text, samples), count in kinds.items()), sep="\n")
    print(f"peak memory grew {peaks[1] / peaks[0] - 1:.1%}")
    if len(kinds) != 1:
        yield "the replies differ"
    if peaks[1] > peaks[0] * (1 + MOST_GROWTH):
        yield "peak memory grew"
    yield from trend(readings, "frame")


def lite(folder: Path, args: argparse.Namespace) -> Iterator[str]:
    """No two questions have the same length, since libraries keep something for each shape that they meet."""
    question, rate = soundfile.read(QUESTION)
    speeds = np.random.default_rng(0).uniform(0.9, 1.1, 60 * args.minutes // PERIOD_S)
    sounds = (soxr.resample(question, rate * speed, RATE) for speed in speeds)
    readings, peak, replies = duplex(folder, (np.pad(each, (0, PERIOD_S * RATE - len(each))) for each in sounds))
    right = sum("Paris" in reply for reply in replies)
    print(f"{args.minutes} minutes: peak {peak:.0f} MB, {len(replies)} of {len(speeds)} replies, {right} name Paris")
    if len(replies) != len(speeds):
        yield "a reply is missing"
    yield from trend(readings, "second")


def over_socket(url: str, mode: str, given: object, last: str) -> bool:
    """Hang up at the first event of the type or kind `last`. False if there was no seat."""
    with connect(url.replace("http", "ws") + "backend", proxy=None) as socket:
        payload = {"mode": mode, "config": {"force_listen_count": 0}}
        socket.send(json.dumps({"type": "session.init", "payload": payload}))
        with suppress(ConnectionClosed):  # the reason is still to be read
            socket.send(json.dumps({"type": "input.append", "input": given}))
        while True:
            event = json.loads(socket.recv(600))
            if last in (event["type"], event.get("kind")):
                return True
            if event.get("reason") == "backend_busy":
                return False
            if event["type"] == "session.closed":
                sys.exit(f"the server closed a session: {event}")


def over_http(url: str, folder: Path) -> None:
    calls = {
        "omni_init": {"media_type": 2, "duplex_mode": True, "force_listen_count": 0, "output_dir": str(folder / "out")},
        "prefill": {"cnt": 1, "audio_path_prefix": "in.wav"},
        "decode": {},
        "break": {"reason": "duplex_stop"},
    }
    with httpx.Client(base_url=url, timeout=600, trust_env=False, verify=False) as http:
        for route, body in calls.items():
            http.post(f"/v1/stream/{route}", json=body).raise_for_status()
        while re.search("^omni_queue_items.* [1-9]", http.get("/metrics").text, re.M):
            time.sleep(0.01)


def server(folder: Path, args: argparse.Namespace) -> Iterator[str]:
    """Four clients in turn: one hears speech, one hangs up before it, one chats, and one uses HTTP."""
    soundfile.write(folder / "in.wav", SILENCE, RATE)
    step = {"audio": base64.b64encode(SILENCE.tobytes()).decode()}
    with started(folder, "serve", "-m", args.model.resolve(), "--port", 0, "--conversations", 1) as process:
        url = url_when_ready(process)
        readings = [read_process(process.pid, 0)]
        for done in range(4, args.conversations + 1, 4):
            question = {"messages": [{"role": "user", "content": f"{done}?"}]}
            visits = (
                ("full_duplex", step, "audio"),
                ("full_duplex", step, "text"),
                ("turn_based", question, "response.done"),
            )
            if not all(over_socket(url, *visit) for visit in visits):
                yield "a client was refused"
            over_http(url, folder)
            readings.append(read_process(process.pid, done))
    yield from trend(readings, "conversation")


def seats(folder: Path, args: argparse.Namespace) -> Iterator[str]:
    """Clients call, hang up early, or chat, at random and all at once, so that every seat is in constant change."""
    step = {"audio": base64.b64encode(SILENCE.tobytes()).decode()}
    visits = Counter[str]()
    replies = set[str]()

    def client(seed: int) -> None:
        chance = random.Random(seed)
        with httpx.Client(base_url=url, timeout=600, trust_env=False, verify=False) as http:
            while time.monotonic() < end:
                last = chance.choice(["session.created", "text", "audio", "chat"])
                if last == "chat":
                    messages = [{"role": "user", "content": f"{chance.random()}?"}]
                    reply = http.post("/v1/chat/completions", json={"messages": messages}).raise_for_status()
                    replies.add(reply.json()["choices"][0]["message"]["content"])
                    visits["chats"] += 1
                else:
                    visits["calls" if over_socket(url, "full_duplex", step, last) else "refused"] += 1

    with started(folder, "serve", "-m", args.model.resolve(), "--port", 0, "--conversations", SEATS) as process:
        url = url_when_ready(process)
        end = time.monotonic() + args.seconds
        readings = []
        with ThreadPoolExecutor(CLIENTS) as pool:
            clients = [pool.submit(client, seed) for seed in range(CLIENTS)]
            while time.monotonic() < end:
                readings.append(read_process(process.pid, visits["calls"] + visits["chats"]))
                time.sleep(READING_S)
        for each in clients:
            each.result()
        time.sleep(1)  # for the last goodbyes
        metrics = httpx.get(f"{url}metrics", trust_env=False).text
    largest = max(map(int, re.findall(r'^omni_batches_total.*size="(\d+)"', metrics, re.M)))
    print(f"{visits['calls']} calls, {visits['refused']} refused; {visits['chats']} chats; batches of up to {largest}")
    if len(replies) != 1:
        yield "the replies differ"
    if "omni_conversation_active 0.0" not in metrics:
        yield "a seat was never given back"
    yield from trend(readings, "conversation", slack=CLIENTS)  # the clients of the moment have threads and sockets


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    runs = parser.add_subparsers(required=True)
    sizes = {
        window: ("--frames", 360),
        lite: ("--minutes", 60),
        server: ("--conversations", 200),
        seats: ("--seconds", 80),
    }
    for run, (size, default) in sizes.items():
        each = runs.add_parser(run.__name__, help=run.__doc__)
        each.set_defaults(run=run)
        each.add_argument(size, type=int, default=default)
        if run is not lite:
            each.add_argument("model", type=Path, help="a seeded bundle")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        sys.exit("; ".join(args.run(Path(folder), args)) or 0)


if __name__ == "__main__":
    main()
