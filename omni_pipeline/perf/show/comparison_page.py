"""What is said of a comparison."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from omni_pipeline.perf.compare import Comparison, Row
from omni_pipeline.perf.remarks import Remark, warnings
from omni_pipeline.perf.show.blocks import Heading, PageBlock, Paragraph, Table, Tiles
from omni_pipeline.perf.show.charts import comparison_chart
from omni_pipeline.perf.show.conclusion import conclusion
from omni_pipeline.perf.show.run_page import remark_lines
from omni_pipeline.perf.show.wording import Wording, number

_TONES = {"lower": "pass", "higher": "fail", "needs_repeats": "warning", "within_noise": "note"}
_HEADLINES = ("pooled_rtf", "compute_rtf", "llm_p50_ms", "heard_p50_ms")
_MOST_NAMED = 5  # figures, in a line of the conclusion
_IDLE_FIGURES = ("wait_ms", "blocked_ms")


def comparison_blocks(comparison: Comparison, broken: Sequence[Remark], say: Wording) -> Iterator[PageBlock]:
    whole = [row for row in comparison.rows if row.stage is None]
    by_stage = [row for row in comparison.rows if row.stage is not None]
    yield Heading(say("comparison"), level=1)
    yield Tiles([_tile(row, say) for row in whole if row.figure in _HEADLINES])
    yield Heading(say("conclusion"))
    yield from _findings([*whole, *by_stage], say)
    yield from _faults(comparison, broken, say)
    yield from remark_lines("note", comparison_notes(comparison), say)

    yield Heading(say("changed"))
    runs = [("A", str(run.report.path)) for run in comparison.a] + [("B", str(run.report.path)) for run in comparison.b]
    yield Table((), runs + [(name, " / ".join(values)) for name, values in comparison.changed.items()])
    if comparison.a[0].stages.keys() & comparison.b[0].stages.keys():
        yield comparison_chart(comparison, say)
    yield from _table(say("whole_run"), whole, say)
    shown = [row for row in by_stage if row.figure not in _IDLE_FIGURES or row.result != "within_noise"]
    yield from _table(say("stages"), shown, say)
    if left_out := len(by_stage) - len(shown):
        yield Paragraph(say("same_waits", count=left_out), "note")
    yield Heading(say("last_of_b"))
    yield from conclusion(comparison.b[-1], say)


def comparison_notes(comparison: Comparison) -> Iterator[Remark]:
    reports = [run.report for run in (*comparison.a, *comparison.b)]
    if any(report.seeded for report in reports):
        yield Remark("seeded")
    if any(report.unpaced for report in reports):
        yield Remark("unpaced")
    if any(report.timing_only for report in reports):
        yield Remark("unnamed_engine")
    if min(len(comparison.a), len(comparison.b)) < 2:
        yield Remark("single_runs")


def _findings(rows: Sequence[Row], say: Wording) -> Iterator[Paragraph]:
    """Where B is better, where it is worse, and what is still open."""
    if not any(row.result in ("lower", "higher") for row in rows):
        yield Paragraph(say("no_difference"), "advice")
    for result in ("lower", "higher", "needs_repeats"):
        names = [f"{_label(row, say)} {_change(row)}".removesuffix(" -") for row in rows if row.result == result]
        if len(names) > _MOST_NAMED:
            names[_MOST_NAMED:] = [say("more_figures", count=len(names) - _MOST_NAMED)]
        if names:
            yield Paragraph(say(f"found_{result}", figures=say("separator").join(names)), f"advice {_TONES[result]}")


def unlike_lines(unlike: Mapping[str, list[str]], say: Wording) -> Iterator[Paragraph]:
    for name, values in unlike.items():
        yield Paragraph(say("warning", text=say("unlike", name=name, values=" / ".join(values))), "warning")


def _faults(comparison: Comparison, broken: Sequence[Remark], say: Wording) -> Iterator[Paragraph]:
    yield from unlike_lines(comparison.unlike, say)
    for run in (*comparison.a, *comparison.b):
        yield from remark_lines("warning", warnings(run), say, prefix=f"{run.report.path}: ")
    yield from remark_lines("limit", broken, say)


def _tile(row: Row, say: Wording) -> tuple[str, str, str]:
    digits = 0 if row.figure.endswith("_ms") and min(row.a, row.b) >= 10 else 2
    values = f"{number(row.a, digits)} \N{RIGHTWARDS ARROW} {number(row.b, digits)}"
    return say("labelled", label=say(row.figure), text=say(row.result)), values, _TONES[row.result]


def _table(title: str, rows: Sequence[Row], say: Wording) -> Iterator[PageBlock]:
    if not rows:
        return
    cells = []
    for row in rows:
        a, b, noise = (number(value, _digits(row)) for value in (row.a, row.b, row.noise))
        cells.append((_label(row, say), a, b, _change(row), noise, say(row.result)))
    yield Heading(title)
    yield Table(say("comparison_columns").split("|"), cells, range(1, 5), [_TONES[row.result] for row in rows])


def _label(row: Row, say: Wording) -> str:
    return f"{row.stage or ''} {say(row.figure)}".strip()


def _digits(row: Row) -> int:
    return 1 if row.figure.endswith("_ms") else 3


def _change(row: Row) -> str:
    return f"{row.b / row.a - 1:+.0%}" if round(row.a, _digits(row)) > 0 else "-"
