"""How reading an input grows with its length, and what it costs to refuse one that is too long.

    python benchmarks/input_size.py

Each figure comes from a fresh process, after its imports, and is the median of the rounds. Times are CPU time.
"""

from __future__ import annotations

import argparse
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from fractions import Fraction
from pathlib import Path

import av
import numpy as np

from omni_pipeline import OmniError, Recording

RATE = 44100
BLOCK = 1152
FPS = 5
MINUTES = (1, 10)
TOO_LONG_MINUTES = 245


def write_minute(path: Path, codec: str, tracks: int, *, video: bool) -> bytes:
    """A minute of stereo noise, in a format whose files can be joined end to end."""
    random = np.random.default_rng(0)
    options = {} if video else {"write_xing": "0", "id3v2_version": "0"}
    with av.open(str(path), "w", options=options) as container:
        streams = [container.add_stream(codec, RATE) for _ in range(tracks)]
        screen = container.add_stream("mpeg2video", 25, width=320, height=180) if video else None
        pictures = 0
        for start in range(0, 60 * RATE, BLOCK):
            for stream in streams:
                assert isinstance(stream, av.AudioStream)
                sound = av.AudioFrame.from_ndarray(random.random((2, BLOCK), np.float32) - 0.5, "fltp", "stereo")
                sound.sample_rate = RATE
                sound.pts = start
                container.mux(stream.encode(sound))
            if screen is not None and pictures * RATE <= start * FPS:
                picture = av.VideoFrame.from_ndarray(np.full((180, 320, 3), pictures % 256, np.uint8), "rgb24")
                picture.pts = pictures
                picture.time_base = Fraction(1, FPS)
                container.mux(screen.encode(picture))
                pictures += 1
    return path.read_bytes()


def peak_memory_mb() -> float:
    """Of this program alone: `getrusage` also counts the one that started it."""
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def measure(path: str) -> dict[str, float]:
    """Runs in the fresh process."""
    memory_mb = peak_memory_mb()
    start = time.process_time()
    figures: dict[str, float] = {}
    try:
        for _ in Recording(path):
            figures.setdefault("first frame, s", time.process_time() - start)
        figures["whole, s"] = time.process_time() - start
    except OmniError:
        figures["refused, s"] = time.process_time() - start
    figures["memory, MB"] = peak_memory_mb() - memory_mb
    return figures


def report(name: str, path: Path, rounds: int, *, piped: bool = False) -> None:
    command = [sys.executable, __file__, "--measure", "-" if piped else str(path)]
    runs = []
    for _ in range(rounds):
        done = subprocess.run(command, input=path.read_bytes() if piped else b"", capture_output=True, check=True)
        runs.append(json.loads(done.stdout))
    figures = (f"{row} {statistics.median(run[row] for run in runs):.2f}" for row in runs[0])
    print(f"{name:36}", *figures, sep="   ", flush=True)


def write_joined(path: Path, minute: bytes, minutes: int) -> None:
    with path.open("wb") as file:
        for _ in range(minutes):
            file.write(minute)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure:
        print(json.dumps(measure(args.measure)))
        return
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "input")
        mp3 = write_minute(Path(folder, "minute.mp3"), "libmp3lame", 1, video=False)
        video = write_minute(Path(folder, "minute.ts"), "mp2", 2, video=True)
        for name, minute, piped in (("MP3", mp3, False), ("video", video, False), ("video, piped", video, True)):
            for minutes in MINUTES:
                write_joined(path, minute, minutes)
                report(f"{name}, {minutes} min", path, args.rounds, piped=piped)
        write_joined(path, mp3, TOO_LONG_MINUTES)
        report(f"MP3, {TOO_LONG_MINUTES} min", path, args.rounds)


if __name__ == "__main__":
    main()
