"""What the benchmarks share: interleaved rounds, ratios with their range, and the programs under test."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import Any, TypeVar

import psutil
from numpy.typing import NDArray

from omni_pipeline.media.wav import WavWriter

RATE = 16_000
Figures = dict[str, float]  # of one run, by name
Result = TypeVar("Result")


def interleave(ways: Mapping[str, Callable[[], Result]], rounds: int) -> dict[str, list[Result]]:
    """Run every way once in each round. They take turns to go first, since a machine's speed drifts."""
    results: dict[str, list[Result]] = {name: [] for name in ways}
    order = list(ways)
    for number in range(1, rounds + 1):
        for name in order:
            print(f"round {number}: {name}", file=sys.stderr)
            results[name].append(ways[name]())
        order.append(order.pop(0))
    return results


def median_of(row: str, runs: Sequence[Figures]) -> float:
    return median(run[row] for run in runs)


def ratio_of(row: str, runs: Sequence[Figures], base: Sequence[Figures], digits: int = 2) -> str:
    """The median and the range of each round's own ratio of `runs` to `base`."""
    if not all(run[row] for run in base):
        return "-"
    ratios = [above[row] / below[row] for above, below in zip(runs, base, strict=True)]
    return f"{median(ratios):.{digits}f} ({min(ratios):.2f} to {max(ratios):.2f})"


def write_wav(path: Path, samples: NDArray[Any]) -> str:
    with path.open("w+b") as file:
        WavWriter(file, RATE).append(samples)
    return str(path)


def run_duplex(command: Sequence[str], output: Path, environment: Mapping[str, str] | None = None) -> float:
    """Run a duplex program to its end, in the folder that it writes to, and return its peak memory in MB."""
    with tempfile.TemporaryFile() as log:
        # As this process was started: importing our package sets variables, which would tune the other side too.
        environment = {**psutil.Process().environ(), **(environment or {})}
        process = subprocess.Popen([*command, "-o", output], env=environment, cwd=output, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            log.seek(0)
            sys.exit(f"{command[0]} failed:\n{log.read()[-2000:].decode(errors='replace')}")
    return usage.ru_maxrss * 1024 / 1e6


@contextmanager
def started(folder: Path, *words: object) -> Iterator[subprocess.Popen[str]]:
    """One of our commands, running until the block ends."""
    command = [sys.executable, "-m", "omni_pipeline", *map(str, words)]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.terminate()


def url_when_ready(server: subprocess.Popen[str]) -> str:
    for line in server.stdout or ():
        if line.startswith("ready"):
            return line.split()[2]
    sys.exit("the server did not start")
