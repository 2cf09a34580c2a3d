"""What is said of several inputs in one pool."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from omni_pipeline.perf.analysis import Analysis
from omni_pipeline.perf.remarks import Remark, notes, warnings
from omni_pipeline.perf.score import Score
from omni_pipeline.perf.show.blocks import Heading, PageBlock, Paragraph, Table, Tiles
from omni_pipeline.perf.show.comparison_page import unlike_lines
from omni_pipeline.perf.show.run_page import remark_lines, share_table
from omni_pipeline.perf.show.wording import Wording, number

_SHARED_NOTES = ("seeded", "no_spare_code", "judge_unchecked")  # the others are of one run's own figures


def score_blocks(score: Score, broken: Sequence[Remark], say: Wording) -> Iterator[PageBlock]:
    yield Heading(say("score_title"), level=1)
    yield Tiles([(say("score"), number(score.rtf, 4), ""), (say("core_frames"), str(score.core_frames), "")])
    if score.rtf is not None:
        yield Paragraph(say("score_line", rtf=score.rtf, frames=score.core_frames, count=len(score.runs)), "advice")
    for obstacle in score.obstacles:
        yield Paragraph(say("no_score", reason=say.remark(obstacle)), "fail")

    yield Heading(say("inputs"))
    yield Table(say("input_columns").split("|"), [_row(run, say) for run in score.runs], range(2))
    if score.pooled:
        yield Heading(say("speed"))
        yield Paragraph(say("all_core_line", rtf=score.pooled.rtf))
        yield from share_table(score.pooled.stage_rtf, say)

    shared = {say.remark(note): note for run in score.runs for note in notes(run) if note.code in _SHARED_NOTES}
    lines = [*remark_lines("note", shared.values(), say), *unlike_lines(score.unlike, say)]
    for run in score.runs:
        lines += remark_lines("warning", warnings(run), say, prefix=f"{run.report.path}: ")
    if lines := lines + remark_lines("limit", broken, say):
        yield Heading(say("findings"))
        yield from lines


def _row(run: Analysis, say: Wording) -> list[str]:
    core = run.pooled.core if run.pooled else []
    rtf = run.pooled.rtf if run.pooled and core else None
    if run.validity is None:
        verdict = "unjudged"
    elif run.validity.invalid:
        verdict = "invalid"
    elif run.validity.late:
        verdict = "not_real_time"
    else:
        verdict = "eligible"
    return [str(len(core)), number(rtf, 4), say(verdict), str(run.report.path)]
