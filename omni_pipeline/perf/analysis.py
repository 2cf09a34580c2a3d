"""Every figure of one run. The warnings, the advice and each output format are views of it."""

from __future__ import annotations

from typing import NamedTuple

from omni_pipeline.perf.pooled import Pooled, by_frame, pool
from omni_pipeline.perf.report import Report
from omni_pipeline.perf.stage_times import StageTime, stage_times
from omni_pipeline.perf.turns import SpokenTurn, spoken_turns
from omni_pipeline.perf.upstream import Upstream, percentile, upstream_figures
from omni_pipeline.perf.validity import Validity, check_validity


class FrameCounts(NamedTuple):
    expected: int | None  # None where the report does not say
    done: int
    failed: int
    dropped: int  # meant, but never answered


class Playback(NamedTuple):
    gaps: int
    total_gap_ms: float
    longest_gap_ms: float
    buffer_ms: float  # the delay at each turn's start that would have avoided every gap


class FirstAudio(NamedTuple):
    """The wait for speech, from the push of a turn's first frame; for lite, from the end-of-turn decision."""

    turns: int
    p50_ms: float | None
    p95_ms: float | None


class SpeechTotals(NamedTuple):
    made_s: float
    heard_s: float  # less, where the user cut in
    cut_turns: int


class Analysis(NamedTuple):
    report: Report
    upstream: Upstream | None  # None for a stage_timing.jsonl
    pooled: Pooled | None  # None without stage timings, and for lite, whose frames are not the judge's
    compute_rtf: float | None  # all compute, listening included, over all speech
    stages: dict[str, StageTime]
    turns: list[SpokenTurn]
    first_audio: FirstAudio
    playback: Playback | None  # None without speech
    frames: FrameCounts
    validity: Validity | None  # None where the judge's checks do not apply

    @property
    def rtf(self) -> tuple[str, float | None]:
        """The best RTF that the report supports, and its name."""
        if self.report.lite:
            return "compute_rtf", self.compute_rtf
        if self.pooled or not self.upstream or self.report.own:
            return "pooled_rtf", self.pooled.rtf if self.pooled else None
        return "e2e_rtf", self.upstream.e2e_rtf

    @property
    def speech(self) -> SpeechTotals:
        cut_turns = sum(turn.cut_at_s is not None for turn in self.turns)
        return SpeechTotals(self.report.speech_s, sum(turn.heard_s for turn in self.turns), cut_turns)

    @property
    def has_first_audio(self) -> bool:
        """Whether that figure means anything. Unpaced frames queue, though not after lite's decision."""
        return self.first_audio.turns > 0 and (self.report.lite or not self.report.unpaced)

    @property
    def stage_rtf(self) -> dict[str, float]:
        """The parts that add up to `rtf`."""
        if self.report.lite and self.compute_rtf:
            return {name: stage.compute_ms / 1000 / self.report.speech_s for name, stage in self.stages.items()}
        return self.pooled.stage_rtf if self.pooled else {}


def analyse(report: Report, interval_ms: float | None = None, frames_expected: int | None = None) -> Analysis:
    pooled = None if report.lite else pool(report.timing)
    stages = stage_times(report, pooled)
    turns = spoken_turns(report)
    compute_s = sum(stage.compute_ms for stage in stages.values()) / 1000
    waits = [turn.first_audio_ms for turn in turns if turn.first_audio_ms is not None]
    gaps = [gap.ms for turn in turns for gap in turn.gaps]
    buffer_ms = max((turn.buffer_ms for turn in turns), default=0)
    return Analysis(
        report=report,
        upstream=None if report.timing_only else upstream_figures(report, interval_ms),
        pooled=pooled,
        compute_rtf=compute_s / report.speech_s if report.spans and report.speech_s > 0 else None,
        stages=stages,
        turns=turns,
        first_audio=FirstAudio(len(waits), percentile(waits, 50), percentile(waits, 95)),
        playback=Playback(len(gaps), sum(gaps), max(gaps, default=0), buffer_ms) if report.speech_s > 0 else None,
        frames=_count_frames(report, frames_expected or report.own.get("frames_expected")),
        validity=check_validity(report, pooled),
    )


def _count_frames(report: Report, expected: int | None) -> FrameCounts:
    timed = [] if report.own else list(by_frame(report.timing, "chunk"))
    numbers = timed if report.timing_only else [frame.number for frame in report.frames]
    failed = sum(frame.total is None for frame in report.frames)
    done = len(numbers) - failed
    pushed = report.own.get("frames_pushed") or 0
    if report.own.get("status") == "failed" and pushed - (report.own.get("frames_dropped") or 0) > len(numbers):
        failed += 1  # a stage that fails takes its frame with it, so that frame has no record
    if report.judge_log:  # it numbers only the frames that it sends
        pushed = len(report.judge_log.chunks) + report.judge_log.dropped
    meant = max(expected or 0, pushed, len(timed), max(numbers, default=0) - min([1, *numbers]) + 1)
    return FrameCounts(expected, done, failed, dropped=max(meant - done - failed, 0))
