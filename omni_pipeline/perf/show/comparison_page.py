"""What is said of a comparison."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from omni_pipeline.perf.compare import Comparison, Row
from omni_pipeline.perf.remarks import Remark, warnings
from omni_pipeline.perf.show.blocks import Heading, PageBlock, Paragraph, Table
from omni_pipeline.perf.show.run_page import ending, remark_lines
from omni_pipeline.perf.show.wording import Wording, number


def comparison_blocks(comparison: Comparison, broken: Sequence[Remark], say: Wording) -> Iterator[PageBlock]:
    runs = [("A", run) for run in comparison.a] + [("B", run) for run in comparison.b]
    rows = [(side, str(run.report.path), say(run.upstream.verdict) if run.upstream else "") for side, run in runs]
    yield Heading(say("comparison"), level=1)
    yield Table((), rows)
    for name, values in comparison.unlike.items():
        yield Paragraph(say("warning", text=say("unlike", name=name, values=" / ".join(values))), "warning")
    if comparison.changed:
        yield Heading(say("changed"))
        yield Table((), [(name, " / ".join(values)) for name, values in comparison.changed.items()])
    yield Heading(say("speed"))
    yield Table(say("comparison_columns").split("|"), [_cells(row, say) for row in comparison.rows], range(1, 5))

    lines = remark_lines("note", comparison_notes(comparison), say)
    for _, run in runs:
        lines += remark_lines("warning", warnings(run), say, prefix=f"{run.report.path}: ")
    lines += remark_lines("limit", broken, say)
    yield from ending(lines, f"{say('conclusion')} (B)", comparison.b[-1], say)


def comparison_notes(comparison: Comparison) -> Iterator[Remark]:
    reports = [run.report for run in (*comparison.a, *comparison.b)]
    if any(report.seeded for report in reports):
        yield Remark("seeded")
    if any(report.timing_only for report in reports):
        yield Remark("unnamed_engine")
    if min(len(comparison.a), len(comparison.b)) < 2:
        yield Remark("single_runs")


def _cells(row: Row, say: Wording) -> Sequence[str]:
    digits = 1 if row.figure.endswith("_ms") else 3
    change = f"{row.b / row.a - 1:+.0%}" if round(row.a, digits) > 0 else "-"
    label = f"{row.stage or ''} {say(row.figure)}".strip()
    return label, number(row.a, digits), number(row.b, digits), change, number(row.noise, digits), say(row.result)
