"""The lines that sum a run up: its pace, llama.cpp-omni's verdict with the reason, and what to try next."""

from __future__ import annotations

from collections.abc import Iterator

from omni_pipeline.perf.advice import advise
from omni_pipeline.perf.analysis import Analysis
from omni_pipeline.perf.show.blocks import Paragraph
from omni_pipeline.perf.show.wording import Wording, number
from omni_pipeline.perf.upstream import Upstream


def conclusion(analysis: Analysis, say: Wording) -> Iterator[Paragraph]:
    advice = advise(analysis)
    if analysis.upstream and analysis.upstream.verdict == "fail":
        key = "verdict_unpaced" if unfair_verdict(analysis) else "verdict_failed"
        checks = say("separator").join(_failed_checks(analysis.upstream, say))
        yield Paragraph(say(key, checks=checks), "note" if unfair_verdict(analysis) else "fail")
    stage = advice.stage if analysis.stages or not advice.stage else say(advice.stage)
    yield Paragraph(say(f"pace_{advice.pace}", stage=stage, load=advice.load), "advice")
    if not advice.step.flag:
        key = "next_none"
    elif advice.pace == "keeps_up":
        key = "next_optional"
    else:
        key = "next"
    yield Paragraph(say(key, flag=advice.step.flag, reason=say.remark(advice.reason)), "advice")


def unfair_verdict(analysis: Analysis) -> bool:
    """Whether llama.cpp-omni fails an unpaced run. Its checks count time in queues, which fill on any host then."""
    return analysis.upstream is not None and analysis.upstream.verdict == "fail" and analysis.report.unpaced


def _failed_checks(upstream: Upstream, say: Wording) -> Iterator[str]:
    bound = number(upstream.interval_ms, 0, "ms")
    figures = {
        "llm": (f"P95 {number(upstream.llm_p95_ms, 0, 'ms')}", bound),
        "first_audio": (f"P95 {number(upstream.first_audio_p95_ms, 0, 'ms')}", bound),
        "tts_rtf": (number(upstream.tts_rtf, 2), "1"),
    }
    for name, (value, limit) in figures.items():
        if upstream.checks[name] is False:
            yield say("failed_check", check=say(name), value=value, limit=limit)
