"""The lines that close a run of `duplex`."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from omni_pipeline.perf.analysis import Analysis, analyse
from omni_pipeline.perf.reading import read_report
from omni_pipeline.perf.remarks import warnings
from omni_pipeline.perf.show.wording import Wording

NONSENSE = ("stuck_output", "silent_audio")  # fast to make, so the figures beside them mean nothing


def summary_lines(report: Path) -> list[str]:
    analysis = analyse(read_report(report))
    say = Wording("en")
    voiding = [say("warning", text=say.remark(found)) for found in warnings(analysis) if found.code in NONSENSE]
    return [*_figures(analysis), *voiding]


def _figures(analysis: Analysis) -> Iterator[str]:
    name, rtf = analysis.rtf
    playback = analysis.playback
    if rtf is None or playback is None:
        yield "no speech was made, so there is no RTF"
        if analysis.upstream and analysis.upstream.llm_p50_ms is not None and not analysis.report.unpaced:
            yield f"{analysis.frames.done} frames, decided in {analysis.upstream.llm_p50_ms:.0f} ms (median)"
        return
    shares = ", ".join(f"{stage} {share:.2f}" for stage, share in analysis.stage_rtf.items())
    seeded = ", on seeded weights" if analysis.report.seeded else ""
    yield f"{name.replace('_rtf', ' RTF')} {rtf:.2f} ({shares}){seeded}"
    if analysis.has_first_audio:
        turns = analysis.first_audio.turns
        start = "the end-of-turn decision" if analysis.report.lite else "the turn's first frame"
        median = f" (median of {turns} turns)" if turns > 1 else ""
        yield f"first audio {analysis.first_audio.p50_ms:.0f} ms after {start}{median}"
    made_s, heard_s, cut_turns = analysis.speech
    if cut_turns:
        replies = "1 reply was" if cut_turns == 1 else f"{cut_turns} replies were"
        yield f"{replies} cut off, so {made_s - heard_s:.1f} s that had been made went unheard"
    speech = f"in {heard_s:.1f} s of speech"
    if playback.gaps:
        gaps = "1 playback gap" if playback.gaps == 1 else f"{playback.gaps} playback gaps"
        cure = f"a start-up buffer of {playback.buffer_ms:.0f} ms would avoid that"
        yield f"{gaps} {speech}, up to {playback.longest_gap_ms:.0f} ms; {cure}"
    else:
        yield f"no playback gaps {speech}"
