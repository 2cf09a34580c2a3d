"""`analyze`: where a run's time went, how two differ, or what several score. It needs only the standard library."""

from __future__ import annotations

import argparse
import gc
import json
import math
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from omni_pipeline.errors import OmniError
from omni_pipeline.perf.analysis import Analysis, analyse
from omni_pipeline.perf.compare import compare
from omni_pipeline.perf.reading import JUDGE_LOG_NAME, JUDGE_META_NAME, TIMING_NAME, read_report, report_in
from omni_pipeline.perf.remarks import LIMIT_EXIT_CODE, LIMITS, broken_limits
from omni_pipeline.perf.score import LEAST_CORE_FRAMES, broken_score_limits, pool_runs
from omni_pipeline.perf.show.blocks import PageBlock, as_html, as_markdown, as_text
from omni_pipeline.perf.show.comparison_page import comparison_blocks
from omni_pipeline.perf.show.data import comparison_data, run_data, score_data
from omni_pipeline.perf.show.run_page import html_blocks, text_blocks
from omni_pipeline.perf.show.score_page import score_blocks
from omni_pipeline.perf.show.wording import LANGUAGES, Wording

_FORMATS = {"md": "Markdown", "json": "JSON", "html": "one self-contained page, with pictures"}


def arguments(parser: argparse.ArgumentParser) -> None:
    run_help = "a perf_report.json, a stage_timing.jsonl, a run's folder or a folder of runs; two are compared"
    parser.add_argument("runs", type=Path, nargs="+", metavar="RUN", help=run_help)
    parser.add_argument("--vs", type=Path, nargs="+", metavar="RUN", help="compare the runs before it with these")
    pool_help = "pool the runs into the judge's score; the default for three or more, and for a folder of runs"
    parser.add_argument("--pool", action="store_true", help=pool_help)
    least_help = "with fewer, a pool has no score (default: %(default)s)"
    parser.add_argument("--min-core-frames", type=int, default=LEAST_CORE_FRAMES, metavar="N", help=least_help)
    unlike_help = "compare or pool unlike engines or workloads, with a warning"
    parser.add_argument("--allow-unlike", action="store_true", help=unlike_help)
    parser.add_argument("--interval-ms", type=int, metavar="N", help="the checks' bound (default: the run's interval)")
    parser.add_argument("--frames", type=int, metavar="N", help="frames expected, for a report that does not say")
    parser.add_argument("--lang", choices=LANGUAGES, default="en")
    for name, text in _FORMATS.items():
        parser.add_argument(f"--{name}", type=Path, metavar="FILE", help=f"also write {text}")
    group = parser.add_argument_group(f"limits (breaking one gives exit code {LIMIT_EXIT_CODE})")
    group.add_argument(
        "--strict", action="store_true", help="fail on any warning, a failed check of the judge's included"
    )
    for flag, text in LIMITS.items():
        group.add_argument(flag, dest=flag, type=_limit, metavar="X", help=text)


def run(args: argparse.Namespace) -> int:
    if args.vs and args.pool:
        raise OmniError("--pool scores one set of runs, and --vs compares two: give one or the other")
    if args.vs:
        sides = [args.runs, args.vs]
    elif len(args.runs) == 2 and not args.pool:
        sides = [[path] for path in args.runs]
    else:
        sides = [args.runs]
    gc.disable()  # a long report is millions of small objects with no cycles, and scanning them doubles the time
    try:
        return _analyse(args, [_load(paths, args) for paths in sides])
    finally:
        gc.enable()


def _analyse(args: argparse.Namespace, sides: Sequence[Sequence[Analysis]]) -> int:
    _check_outputs(args, [run.report.path for side in sides for run in side])
    say = Wording(args.lang)
    limits = {flag: limit for flag in LIMITS if (limit := getattr(args, flag)) is not None}
    if len(sides) == 1 and (args.pool or len(sides[0]) > 1):
        score = pool_runs(sides[0], args.min_core_frames, args.allow_unlike)
        broken = list(broken_score_limits(score, limits, args.strict))
        blocks = list(score_blocks(score, broken, say))
        _show(args, blocks, page=blocks, data=score_data(score, broken, say))
        return LIMIT_EXIT_CODE if broken else 0
    broken = [found for run in sides[-1] for found in broken_limits(run, limits, args.strict)]
    if len(sides) == 2:
        comparison = compare(sides[0], sides[1], args.allow_unlike)
        blocks = list(comparison_blocks(comparison, broken, say))
        _show(args, blocks, page=blocks, data=comparison_data(comparison, broken, say))
        return LIMIT_EXIT_CODE if broken else 0
    (analysis,) = sides[0]
    blocks = list(text_blocks(analysis, broken, say))
    _show(args, blocks, page=html_blocks(analysis, broken, say), data=run_data(analysis, broken, say))
    if broken:
        return LIMIT_EXIT_CODE
    return analysis.upstream.exit_code if analysis.upstream else 0


def _limit(text: str) -> float:
    with suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"should be a number, 0 or more, not {text!r}")


def _load(paths: Sequence[Path], args: argparse.Namespace) -> list[Analysis]:
    files = [file for path in paths for file in _runs_in(path) or [path]]
    return [analyse(read_report(file), args.interval_ms, args.frames) for file in files]


def _runs_in(path: Path) -> list[Path]:
    """The members of a folder of runs: their own folders, or else their files."""
    if not path.is_dir() or report_in(path):
        return []
    members = sorted(path.iterdir())
    return [*filter(report_in, members)] or [member for member in members if member.suffix in (".json", ".jsonl")]


def _check_outputs(args: argparse.Namespace, inputs: Sequence[Path]) -> None:
    outputs = {name: path for name in _FORMATS if (path := getattr(args, name))}
    beside = [path.with_name(name) for path in inputs for name in (TIMING_NAME, JUDGE_LOG_NAME, JUDGE_META_NAME)]
    read = [file for file in (*inputs, *beside) if file.exists()]
    if len({path.resolve() for path in outputs.values()}) < len(outputs):
        raise OmniError("--md, --json and --html each need a file of their own")
    for name, path in outputs.items():
        if path.exists() and any(map(path.samefile, read)):
            raise OmniError(f"--{name} {path} is an input, and would be overwritten")


def _show(args: argparse.Namespace, blocks: Sequence[PageBlock], page: Iterable[PageBlock], data: object) -> None:
    if args.md:
        _write(args.md, as_markdown(blocks))
    if args.json:
        _write(args.json, json.dumps(data, indent=2) + "\n")
    if args.html:
        _write(args.html, as_html(list(page), args.lang))
    encoding = sys.stdout.encoding or "utf-8"
    print(as_text(blocks).encode(encoding, "replace").decode(encoding), end="")


def _write(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise OmniError(f"cannot write {path}: {error.strerror}") from None
