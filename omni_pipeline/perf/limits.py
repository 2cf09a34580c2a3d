"""Thresholds that fail a CI job."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from omni_pipeline.perf.analysis import Analysis
from omni_pipeline.perf.findings import Finding, finding, warnings

EXIT_CODE = 4  # upstream's verdicts have 0, 2 and 3
LIMITS = {
    "--max-rtf": "pooled RTF; for lite, compute RTF; for a report with no stage times, e2e RTF",
    "--max-decision-ms": "P95 from a frame's push to its decision",
    "--max-first-audio-ms": "P95 of first audio, over every turn",
    "--max-gap-ms": "longest playback gap",
}


def broken_limits(analysis: Analysis, limits: Mapping[str, float], strict: bool) -> Iterator[Finding]:
    """A figure that the run does not define breaks its limit, or a run that did nothing would pass them all."""
    upstream, playback = analysis.upstream, analysis.playback
    figures = {
        "--max-rtf": analysis.rtf,
        "--max-decision-ms": ("llm_p95_ms", upstream.llm_p95_ms if upstream else None),
        "--max-first-audio-ms": ("heard_p95_ms", analysis.first_audio.p95_ms),
        "--max-gap-ms": ("longest_gap_ms", playback.longest_gap_ms if playback else None),
    }
    for flag, limit in limits.items():
        name, value = figures[flag]
        if value is None or value > limit:
            code = "limit_unmeasured" if value is None else "limit_exceeded"
            yield finding(code, flag=flag, limit=limit, figure=name, value=value)
    if strict and (found := warnings(analysis)):
        yield finding("strict", codes=", ".join(each.code for each in found))
