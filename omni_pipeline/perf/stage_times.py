"""Where each stage's time went: computing, waiting in its queue, or blocked on the next one."""

from __future__ import annotations

from collections import defaultdict
from statistics import fmean
from typing import NamedTuple

from omni_pipeline.perf.pooled import STAGES, Pooled
from omni_pipeline.perf.report import Report

_SPEECH_STAGES = ("tts", "flow", "vocoder")


class StageTime(NamedTuple):
    """Totals over the run. `load` is compute over the real time that it serves: above 1, the stage falls behind."""

    compute_ms: float
    wait_ms: float | None
    blocked_ms: float | None
    load: float
    frame_ms: list[float]  # the compute of each frame that it worked on


def stage_times(report: Report, pooled: Pooled | None) -> dict[str, StageTime]:
    if report.spans:
        return _from_spans(report)
    if not pooled:
        return {}
    times = {stage: [cost.stage_ms[stage] for cost in pooled.scored] for stage in STAGES}
    return {stage: StageTime(sum(ms), None, None, pooled.stage_rtf[stage], ms) for stage, ms in times.items()}


def _from_spans(report: Report) -> dict[str, StageTime]:
    compute: defaultdict[str, defaultdict[int, float]] = defaultdict(lambda: defaultdict(float))
    idle: defaultdict[tuple[str, str], float] = defaultdict(float)
    for stage, kind, frame, start, end, _ in report.spans:
        if kind == "compute":
            compute[stage][frame] += end - start
        else:
            idle[stage, "wait" if kind == "batch" else kind] += end - start
    talking = {frame.number for frame in report.frames if frame.talks}
    served_ms = 1000 * report.speech_s or max(len(report.frames), 1) * report.frame_ms  # the speech, or else the input
    times = {}
    for stage in report.part("stages") or list(compute):
        frames = compute[stage]
        total = sum(frames.values())
        if report.lite or stage in _SPEECH_STAGES:
            load = total / served_ms
        else:  # speaking costs the LLM more than listening does, and that is when it must keep up
            hardest = [ms for frame, ms in frames.items() if frame in talking] or list(frames.values()) or [0]
            load = fmean(hardest) / report.frame_ms
        times[stage] = StageTime(total, idle[stage, "wait"], idle[stage, "blocked"], load, list(frames.values()))
    return times
