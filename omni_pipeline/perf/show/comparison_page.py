"""What is said of a comparison."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from omni_pipeline.perf.compare import Comparison, Row
from omni_pipeline.perf.findings import Finding, finding, warnings
from omni_pipeline.perf.show.blocks import Block, Heading, Line, Table
from omni_pipeline.perf.show.run_page import conclusion
from omni_pipeline.perf.show.words import Words, number


def comparison_blocks(comparison: Comparison, broken: Sequence[Finding], say: Words) -> Iterator[Block]:
    sides = {"A": comparison.a, "B": comparison.b}
    yield Heading(say("comparison"), 1)
    runs = [(side, run) for side, each in sides.items() for run in each]
    yield Table(
        (), [(side, str(run.report.path), say(run.upstream.verdict) if run.upstream else "") for side, run in runs]
    )
    for name, values in comparison.unlike.items():
        yield Line(say("warning", text=say("unlike", name=name, values=" / ".join(values))), "warning")
    if comparison.changed:
        yield Heading(say("changed"))
        yield Table((), [(name, " / ".join(values)) for name, values in comparison.changed.items()])
    yield Heading(say("speed"))
    yield Table(say("comparison_columns").split("|"), [_cells(row, say) for row in comparison.rows], range(1, 5))

    lines = [Line(say("note", text=say.finding(note)), "note") for note in comparison_notes(comparison)]
    for _, run in runs:
        lines += [
            Line(say("warning", text=f"{run.report.path}: {say.finding(each)}"), "warning") for each in warnings(run)
        ]
    lines += [Line(say("limit", text=say.finding(each)), "fail") for each in broken]
    if lines:
        yield Heading(say("findings"))
        yield from lines
    yield Heading(f"{say('conclusion')} (B)")
    yield from conclusion(comparison.b[-1], say)


def comparison_notes(comparison: Comparison) -> list[Finding]:
    reports = [run.report for run in (*comparison.a, *comparison.b)]
    holds = {
        "seeded": any(report.seeded for report in reports),
        "unnamed_engine": any(report.timing_only for report in reports),
        "single_runs": min(len(comparison.a), len(comparison.b)) < 2,
    }
    return [finding(code) for code, applies in holds.items() if applies]


def _cells(row: Row, say: Words) -> Sequence[str]:
    digits = 1 if row.figure.endswith("_ms") else 3
    change = f"{row.b / row.a - 1:+.0%}" if round(row.a, digits) > 0 else "-"
    label = f"{row.stage or ''} {say(row.figure)}".strip()
    return label, number(row.a, digits), number(row.b, digits), change, number(row.noise, digits), say(row.result)
