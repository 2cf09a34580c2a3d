"""What `evaluate` prints: how far it has got, and the summary."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import timedelta
from typing import Any, TypeVar

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from omni_pipeline import Engine
from omni_pipeline.commands.view import print_engine
from omni_pipeline.evaluation.results import SUMMARY, Summary
from omni_pipeline.evaluation.suites import Measure, Suite

_LOG_EVERY_S = 30
_NAMED = 5  # of a longer list

T = TypeVar("T")


def show_question_engine(engine: Engine) -> None:
    """With no warning of the missing reference voice, since to follow it would change the prompt."""
    description = engine.describe()
    if description["facts"].get("reference voice") == "none":
        description["facts"]["reference voice"] = "none, as in the harness"
    print_engine(description)


def counted(results: Iterable[T], total: int, label: str) -> Iterator[T]:
    """A bar on a terminal, and in a log a line now and then."""
    if sys.stderr.isatty():
        columns = *Progress.get_default_columns(), MofNCompleteColumn()
        with Progress(*columns, console=Console(stderr=True), transient=True, speed_estimate_period=3600) as bar:
            yield from bar.track(results, total, description=label)
        return
    began = logged = time.monotonic()
    for done, result in enumerate(results, 1):
        yield result
        now = time.monotonic()
        if done < total and now - logged >= _LOG_EVERY_S:
            left = timedelta(seconds=round((now - began) / done * (total - done)))
            print(f"{label}: {done:,} of {total:,}, about {left} left", file=sys.stderr, flush=True)
            logged = now


def summary_lines(suite: Suite, summary: Summary) -> Iterator[str]:
    scorer = f", scored by {summary['scorer']}" if summary["scorer"] else ""
    yield f"{suite.name}: {summary['items']['chosen']:,} items{scorer}"
    for measure in suite.measures:
        score = summary["scores"][measure.name]
        yield f"  {measure.name} {_figure(measure, score)}"
        if score["items"]:
            yield f"    {_gate(measure, score['gate'])}"
    if unanswered := summary.get("unanswered"):
        yield f"  {len(unanswered):,} unanswered: {_some(unanswered)}"
    if "accuracy_of_answered" in summary and summary["accuracy_of_answered"]["items"] < summary["items"]["chosen"]:
        yield f"  accuracy of the answered {_figure(suite.measures[0], summary['accuracy_of_answered'])}"
    if faults := summary["faults"]:
        yield f"  {len(faults):,} could not be run: {_some([fault['id'] for fault in faults])}"
    if against := summary.get("against"):
        yield f"against {against['earlier']} ({'; '.join(against['changed']) or 'the same settings'})"
        for measure in suite.measures:
            if measure.name in against["measures"]:
                yield from _difference(measure, against["measures"][measure.name])
        if not against["measures"]:
            yield "  no item has a score in both runs"


def _figure(measure: Measure, score: Mapping[str, Any]) -> str:
    if score["value"] is None:
        return "was not measured"
    margin = "" if score["margin"] is None else f" ± {measure.show(score['margin'])}"
    return f"{measure.show(score['value'])}{'%' if measure.percent else ''}{margin} over {score['items']:,} items"


def _gate(measure: Measure, gate: Mapping[str, Any]) -> str:
    line = f"the gate of at {'least' if measure.higher_is_better else 'most'} {measure.gate}: {gate['verdict']}"
    return f"{line}, since {'; '.join(gate['reasons'])}" if gate["reasons"] else line


def _difference(measure: Measure, found: Mapping[str, Any]) -> Iterator[str]:
    change = measure.show(found["difference"], sign="+")
    if found["margin"] is not None:
        change += f" ± {measure.show(found['margin'])}"
    figures = f"{measure.show(found['earlier'])} -> {measure.show(found['now'])}"
    yield f"  {measure.name} {figures} ({change}): {found['verdict']}"
    moved = f"{found['worse']:,} are worse and {found['better']:,} better"
    yield f"    of {found['pairs']:,} pairs, {moved}; p = {found['p']:.2g}"


def _some(names: Sequence[str]) -> str:
    rest = f"; {SUMMARY} has the other {len(names) - _NAMED:,}" if len(names) > _NAMED else ""
    return "; ".join(names[:_NAMED]) + rest
