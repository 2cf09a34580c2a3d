"""`tune`: search queue depths, thread counts and NUMA placement within a time budget, and write a config."""

from __future__ import annotations

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from omni_pipeline import OmniError, Settings
from omni_pipeline.commands.options import add_settings, read_settings, whole_number
from omni_pipeline.commands.tune.candidates import Change, candidates
from omni_pipeline.commands.tune.search import Search, spelled
from omni_pipeline.commands.tune.trial import Trial, as_toml, run_trial
from omni_pipeline.commands.view import clear_progress, notice, progress
from omni_pipeline.files import replacing
from omni_pipeline.perf.remarks import warnings
from omni_pipeline.perf.show.wording import Wording
from omni_pipeline.perf.summary import NONSENSE
from omni_pipeline.runtime.placement import allowed_cpus, cpu_quota, numa_nodes
from omni_pipeline.settings.loading import VARIABLES

_MARK = "# Written by omni-pipeline tune"


def arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-o", "--output", type=Path, default=Path("tuned.toml"), metavar="FILE", help="default: tuned.toml")
    add("--budget", type=whole_number, default=600, metavar="S", help="seconds in all (default: 600)")
    add("--repeats", type=whole_number, default=3, metavar="N", help="runs that confirm a gain (default: 3)")
    workload = parser.add_argument_group("the workload, as for duplex (default: the built-in question, in real time)")
    source = workload.add_mutually_exclusive_group()
    source.add_argument("--input", metavar="FILE")
    source.add_argument("--test", nargs=2, metavar=("PREFIX", "N"))
    workload.add_argument("--image", metavar="FILE")
    workload.add_argument("--tail", type=whole_number, metavar="S")
    workload.add_argument("--stream-interval", type=whole_number, metavar="MS")
    add_settings(parser)


def run(args: argparse.Namespace) -> int:
    settings = read_settings(args)
    if args.repeats < 2:
        raise OmniError("--repeats should be 2 or more: one run cannot tell a gain from noise")
    _check_output(args.output)
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the running trial ends too
    try:
        search = _search(settings, args)
    finally:
        signal.signal(signal.SIGTERM, previous)
    left = len(search.untried())
    untried = f"; the budget left {left} untried" if left else ""
    print(f"tried {len(search.tried)} changes{untried}")
    if search.best:
        print(f"{spelled(search.best)}: {1 - search.lag_ratio:.0%} less lag")
    else:
        print("the starting settings stay")
    print(f"use them with --config {args.output}")
    for variable, names in VARIABLES.items():
        if os.environ.get(variable) and search.best.keys() & names:
            notice(f"{variable} is set, and would override the file: unset it")
    return 0


def _search(settings: Settings, args: argparse.Namespace) -> Search:
    began = time.monotonic()
    nodes = {node: usable for node, cpus in numa_nodes().items() if (usable := cpus & allowed_cpus())}
    cpus = min(len(allowed_cpus()), cpu_quota() or sys.maxsize)

    def clock() -> str:
        return f"[{time.monotonic() - began:{len(str(args.budget))}.0f} of {args.budget} s]"

    def measure(change: Change) -> Trial:
        progress(f"{clock()} running {spelled(change) or 'the starting settings'}"[:100])
        try:
            return run_trial(settings.changed(change), _workload(args), began + args.budget - time.monotonic())
        finally:
            clear_progress()

    try:
        search = Search(measure, lambda trial: candidates(trial.analysis, nodes, cpus), args.repeats)
    except subprocess.TimeoutExpired:
        raise OmniError(f"one run takes over the whole budget of {args.budget} s: raise --budget") from None
    for found in warnings(search.trial.analysis):
        if found.code in ("never_speaks", *NONSENSE):
            raise OmniError(f"{Wording('en').remark(found)}. Choose another --input, or add --tail")
    _write(args.output, settings, search)
    with suppress(subprocess.TimeoutExpired):
        for line in search.steps():
            _write(args.output, settings, search)  # each time, so that Ctrl-C keeps what was found
            print(f"{clock()} {line}", flush=True)
    return search


def _workload(args: argparse.Namespace) -> list[str]:
    given = {name: getattr(args, name.replace("-", "_")) for name in ("input", "image", "tail", "stream-interval")}
    flags = [f"--{name}={value}" for name, value in given.items() if value is not None]
    return [*flags, "--test", *args.test] if args.test else flags


def _check_output(path: Path) -> None:
    if path.exists() and not (path.is_file() and path.read_bytes().startswith(_MARK.encode())):
        raise OmniError(f"{path} was not written by tune, and would be overwritten: choose another -o")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise OmniError(f"cannot write {path}: {error.strerror}") from None


def _write(path: Path, settings: Settings, search: Search) -> None:
    host = search.trial.analysis.report.part("host")
    header = f"{_MARK} on {host['cpus']} CPUs of {host['processor']}.\n# Changed: {spelled(search.best) or 'nothing'}\n"
    with replacing(path) as partial:
        partial.write_text(header + as_toml(settings.changed(search.best)), encoding="utf-8")
