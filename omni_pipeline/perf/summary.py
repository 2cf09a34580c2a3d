"""The lines that close a run of `duplex`."""

from __future__ import annotations

from pathlib import Path

from omni_pipeline.perf.analysis import Analysis, analyse
from omni_pipeline.perf.findings import warnings
from omni_pipeline.perf.reading import read_report
from omni_pipeline.perf.show.words import Words

_NONSENSE = ("stuck_output", "silent_audio")  # fast to make, so the figures beside them mean nothing


def summary_lines(report: Path) -> list[str]:
    analysis = analyse(read_report(report))
    say, voiding = Words("en"), (found for found in warnings(analysis) if found.code in _NONSENSE)
    return [*_figures(analysis), *(say("warning", text=say.finding(found)) for found in voiding)]


def _figures(analysis: Analysis) -> list[str]:
    (name, rtf), playback = analysis.rtf, analysis.playback
    if rtf is None or playback is None:
        return _without_speech(analysis)
    shares = ", ".join(f"{stage} {share:.2f}" for stage, share in analysis.stage_rtf.items())
    seeded = ", on seeded weights" * analysis.report.seeded
    lines = [f"{name.replace('_rtf', ' RTF')} {rtf:.2f} ({shares}){seeded}"]
    if turns := analysis.first_audio.turns:
        start = "the end-of-turn decision" if analysis.report.lite else "the turn's first frame"
        median = f" (median of {turns} turns)" * (turns > 1)
        lines.append(f"first audio {analysis.first_audio.p50_ms:.0f} ms after {start}{median}")
    speech = f"in {analysis.report.speech_s:.1f} s of speech"
    if not playback.gaps:
        return [*lines, f"no playback gaps {speech}"]
    gaps = f"{playback.gaps} playback gap{'s' * (playback.gaps > 1)} {speech}, up to {playback.longest_gap_ms:.0f} ms"
    return [*lines, f"{gaps}; a start-up buffer of {playback.buffer_ms:.0f} ms would avoid that"]


def _without_speech(analysis: Analysis) -> list[str]:
    lines = ["no speech was made, so there is no RTF"]
    if analysis.upstream and analysis.upstream.llm_p50_ms is not None:
        lines.append(f"{analysis.frames.done} frames, decided in {analysis.upstream.llm_p50_ms:.0f} ms (median)")
    return lines
