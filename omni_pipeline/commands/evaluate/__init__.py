"""`evaluate`: the challenge's accuracy suites, run here or by the official harness."""

from __future__ import annotations

import argparse

from omni_pipeline.commands.evaluate import harness, suite

_SUITES = {
    "video-mme": "questions about videos. DATA has the Parquet file and data/",
    "daily-omni": "questions about videos with sound. DATA has qa.json or daily_omni.jsonl, and Videos/",
    "seed-tts": "sentences read aloud in cloned voices. DATA has meta.lst",
}


def arguments(parser: argparse.ArgumentParser) -> None:
    tasks = parser.add_subparsers(dest="task", required=True, metavar="TASK")

    def task(name: str, summary: str) -> argparse.ArgumentParser:
        each = tasks.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        verbose = "show native libraries' logs, and tracebacks"
        each.add_argument("-v", "--verbose", action="store_true", default=argparse.SUPPRESS, help=verbose)
        return each

    for name, summary in _SUITES.items():
        suite.arguments(task(name, summary), name)
    harness.arguments(task("harness", "write stand-ins for the official harness's three programs"))
    harness.stand_in_arguments(task("stand-in", "what each of those stand-ins runs"))


def run(args: argparse.Namespace) -> int:
    if args.task == "harness":
        return harness.write_stand_ins(args)
    if args.task == "stand-in":
        return harness.run_stand_in(args)
    return suite.run(args)
