"""Where each stage's time went: computing, waiting in its queue, or blocked on the next one."""

from __future__ import annotations

from collections import defaultdict
from statistics import fmean
from typing import NamedTuple

from omni_pipeline.perf.pooled import STAGES, Pooled
from omni_pipeline.perf.report import Report

_SPEECH_STAGES = ("tts", "flow", "vocoder")
_LITE_LISTENERS = ("vad", "vpm", "apm")  # their work grows with the input, however little is said in reply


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
    worked: defaultdict[str, set[int]] = defaultdict(set)
    for stage, kind, frame, start, end, label in report.spans:
        if kind != "compute":
            idle[stage, "wait" if kind == "batch" else kind] += end - start
            continue
        compute[stage][frame] += end - start
        if label != "flushed":  # the input's end reaches every stage, whether or not that frame gave it work
            worked[stage].add(frame)
    times = {}
    for stage in report.part("stages") or list(compute):
        total = sum(compute[stage].values())
        frames = {frame: ms for frame, ms in compute[stage].items() if frame in worked[stage]}
        load = _load(report, stage, total, frames)
        times[stage] = StageTime(total, idle[stage, "wait"], idle[stage, "blocked"], load, list(frames.values()))
    return times


def _load(report: Report, stage: str, total_ms: float, frames: dict[int, float]) -> float:
    input_ms = max(len(report.frames), 1) * report.frame_ms
    if report.lite and stage in _LITE_LISTENERS:
        return total_ms / input_ms
    if report.lite or stage in _SPEECH_STAGES:
        return total_ms / (1000 * report.speech_s or input_ms)
    # Speaking costs the LLM more than listening does, and that is when it must keep up.
    talking = {frame.number for frame in report.frames if frame.talks}
    hardest = [ms for frame, ms in frames.items() if frame in talking] or list(frames.values()) or [0]
    return fmean(hardest) / report.frame_ms
