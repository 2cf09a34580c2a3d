"""`tune`: search queue depths, thread counts and NUMA placement within a time budget, and write a config."""

from __future__ import annotations

import argparse
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from omni_pipeline import OmniError, Settings
from omni_pipeline.commands.options import add_settings, read_settings, whole_number
from omni_pipeline.commands.tune.budget import Budget
from omni_pipeline.commands.tune.candidates import Change, candidates
from omni_pipeline.commands.tune.config_file import ConfigFile
from omni_pipeline.commands.tune.search import Search, spelled
from omni_pipeline.commands.tune.trial import Trial, run_trial
from omni_pipeline.commands.view import clear_progress, notice, progress
from omni_pipeline.perf.remarks import warnings
from omni_pipeline.perf.show.wording import Wording
from omni_pipeline.perf.summary import NONSENSE
from omni_pipeline.runtime.placement import allowed_cpus, cpu_quota, numa_nodes
from omni_pipeline.settings.loading import VARIABLES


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
    for name in filter(None, (args.input, args.image)):
        if name == "-" or (Path(name).exists() and not Path(name).is_file()):
            raise OmniError(f"every run reads {name} anew, so it must be a plain file: save it first")
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the running trial ends too
    try:
        search = _search(settings, args)
    finally:
        signal.signal(signal.SIGTERM, previous)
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
    budget = Budget(args.budget, args.repeats)
    config = ConfigFile(args.output)
    nodes = {node: usable for node, cpus in numa_nodes().items() if (usable := cpus & allowed_cpus())}
    cpus = min(len(allowed_cpus()), cpu_quota() or sys.maxsize)

    def measure(change: Change) -> Trial:
        progress(f"{budget} running {spelled(change) or 'the starting settings'}"[:100])
        try:
            with budget.timing_a_run():
                return run_trial(settings.changed(change), _workload(args), budget.left_s)
        finally:
            clear_progress()

    search = Search(measure, lambda trial: candidates(trial.analysis, nodes, cpus), args.repeats)
    for found in warnings(search.trial.analysis):
        if found.code in ("never_speaks", *NONSENSE):
            raise OmniError(f"{Wording('en').remark(found)}. Choose another --input, or add --tail")
    budget.require_one_change(len(search.untried()))
    config.write(settings, search)
    with suppress(subprocess.TimeoutExpired):
        for line in search.steps():
            config.write(settings, search)  # each time, so that Ctrl-C keeps what was found
            print(f"{budget} {line}", flush=True)
            if search.tried and not budget.fits_another_change():
                break
    print(f"tried {len(search.tried)} changes")
    if left := len(search.untried()):
        print(f"the budget left {left} untried: about --budget {budget.needed_for(len(search.tried) + left)} tries all")
    return search


def _workload(args: argparse.Namespace) -> list[str]:
    given = {name: getattr(args, name.replace("-", "_")) for name in ("input", "image", "tail", "stream-interval")}
    flags = [f"--{name}={value}" for name, value in given.items() if value is not None]
    return [*flags, "--test", *args.test] if args.test else flags
