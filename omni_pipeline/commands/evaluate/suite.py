"""`evaluate video-mme`, `daily-omni` and `seed-tts`: one suite, from its data to its summary."""

from __future__ import annotations

import argparse
from importlib.util import find_spec
from pathlib import Path

from omni_pipeline import OmniError
from omni_pipeline.commands.download import add_source
from omni_pipeline.commands.evaluate.runs import QuestionRun, SpeechRun, SuiteRun, main_language
from omni_pipeline.commands.evaluate.showing import summary_lines
from omni_pipeline.commands.options import add_settings, read_settings, whole_number
from omni_pipeline.evaluation.comparison import compare, require_comparable
from omni_pipeline.evaluation.items import stratified
from omni_pipeline.evaluation.results import Summary, open_results, read_earlier
from omni_pipeline.evaluation.suites import SEED_TTS, SUITES, QuestionSuite
from omni_pipeline.evaluation.summary import summarise
from omni_pipeline.text import one_line

WORSE = 3  # the exit code of a gate that failed, and of a run that is worse than the earlier one


def arguments(parser: argparse.ArgumentParser, name: str) -> None:
    parser.add_argument("data", type=Path, metavar="DATA", help="the data set's folder, or its list of items")
    folder = Path("output", name)
    parser.add_argument("-o", "--output", type=Path, default=folder, metavar="DIR", help=f"default: {folder}")
    subset = "a stratified share of the videos or voices, such as 0.1"
    parser.add_argument("--subset", type=_share, default=1.0, metavar="SHARE", help=subset)
    parser.add_argument("--first", type=whole_number, metavar="N", help="only the first N items")
    parser.add_argument("--against", type=Path, metavar="EARLIER", help="an earlier run's folder, to compare with")
    if name == SEED_TTS.name:
        parser.add_argument("--language", choices=("zh", "en"), help="default: that of most sentences")
        scorers = "the harness's evaluation folder, whose scripts then score the speech (default: our Whisper)"
        parser.add_argument("--official-scorers", type=Path, metavar="DIR", help=scorers)
        add_source(parser)
    add_settings(parser, seats=True)


def run(args: argparse.Namespace) -> int:
    suite = SUITES[args.task]
    if missing := [name for name in suite.packages if not find_spec(name)]:
        raise OmniError(f"{suite.name} needs {', '.join(missing)}: run pip install '.[evaluate]' in the project")
    everything = suite.read(args.data)
    items = stratified(everything, args.subset)[: args.first or None]
    settings = read_settings(args)
    suite_run: SuiteRun
    if isinstance(suite, QuestionSuite):
        suite_run = QuestionRun(suite, settings)
    else:
        language = args.language or main_language(everything)
        suite_run = SpeechRun(settings, everything, language, args.official_scorers, args.source)
    heading = suite_run.heading() | {"data": str(args.data.resolve()), "subset": args.subset, "first": args.first}
    earlier = None
    if args.against:
        earlier = read_earlier(args.against, suite.name)
        require_comparable(earlier, items, heading["scorer"])
        if earlier.folder.resolve() == args.output.resolve():
            raise OmniError(f"--against names this run's own folder, {args.output}: name another with -o")
    with open_results(args.output) as results:
        results.begin(heading, everything)
        try:
            suite_run.run(items, results)
        finally:
            results.save(summarise(suite, items, [results.row(item) for item in items], suite_run.caveats()))
        if earlier:
            results.save({"against": compare(suite, items, earlier, results)})
    for line in [*summary_lines(suite, results.summary), f"files in {args.output}"]:
        print(one_line(line))
    return _exit_code(results.summary)


def _share(text: str) -> float:
    try:
        share = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        share = 0
    if not 0 < share <= 1:
        raise argparse.ArgumentTypeError(f"should be over 0 and at most 1, such as 0.1 or 10%, not {text!r}")
    return share


def _exit_code(summary: Summary) -> int:
    verdicts = [score["gate"]["verdict"] for score in summary["scores"].values()]
    verdicts += [measure["verdict"] for measure in summary.get("against", {}).get("measures", {}).values()]
    if "failed" in verdicts or "worse" in verdicts:
        return WORSE
    return 1 if summary["faults"] else 0
