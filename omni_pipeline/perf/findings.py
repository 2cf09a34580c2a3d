"""What a reader should know before trusting a run's figures."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import groupby
from typing import Any, NamedTuple

from omni_pipeline.perf.analysis import Analysis
from omni_pipeline.perf.pooled import by_frame, figure
from omni_pipeline.perf.turns import Turn, is_silent

_FORCED_FRAMES = 3  # upstream listens to these whatever the model wants
_FEW = 5  # frames or turns: too few to judge by
_AUDIBLE_GAP_MS = 250  # a turn's first chunk is 160 ms short of a frame, which leaves a smaller gap on any host
_REPEATS = 6  # of one frame's text, or of one chunk's level
_LOOP = re.compile(r"(.{1,8}?)\1{15}")


class Finding(NamedTuple):
    code: str  # stable, and the key of its wording
    values: dict[str, Any]


def finding(code: str, **values: object) -> Finding:
    return Finding(code, values)


def warnings(analysis: Analysis) -> list[Finding]:
    """Faults of the run, and what makes its figures look better than it was. `--strict` fails on any."""
    checks = (_ending, _timings) if analysis.report.timing_only else (_ending, _behaviour, _output, _timings)
    return [found for check in checks for found in check(analysis)]


def notes(analysis: Analysis) -> Iterator[Finding]:
    """Limits of the measurement, which are no fault of the run."""
    report, upstream, pooled = analysis.report, analysis.upstream, analysis.pooled
    if report.seeded:
        yield finding("seeded")
    if report.lite:
        yield finding("lite")
    if report.meta.get("stream_interval_ms") == 0:
        yield finding("unpaced")
    if not report.speech_on:
        yield finding("speech_off")
    if upstream and not report.own:
        yield finding("timing_beside" if report.timing else "no_stage_times")
    if upstream and upstream.audio_turns > upstream.matched_turns:
        yield finding("unmatched_audio", count=upstream.audio_turns - upstream.matched_turns)
    if 0 < analysis.first_audio.turns < _FEW:
        yield finding("few_turns", count=analysis.first_audio.turns)
    if pooled and len(pooled.core) < _FEW:
        yield finding("few_core_frames", count=len(pooled.core)) if pooled.core else finding("no_core_frames")
    if pooled and pooled.core:
        lengths = [cost.audio_ms for cost in pooled.core]
        if max(lengths) - min(lengths) > 1 or any(cost.wavs > 1 for cost in pooled.core):
            yield finding("uneven_core_frames")


def _ending(analysis: Analysis) -> Iterator[Finding]:
    own, frames = analysis.report.own, analysis.frames
    if own.get("status", "complete") != "complete":
        yield finding("ended_early", done=frames.done, why=own.get("error") or own["status"])
    if frames.dropped:
        yield finding("dropped_frames", count=frames.dropped)
    if count := own.get("pictures_dropped"):
        yield finding("dropped_pictures", count=count)
    if frames.failed:
        yield finding("failed_frames", count=frames.failed)


def _behaviour(analysis: Analysis) -> Iterator[Finding]:
    report = analysis.report
    talks = [frame.talks for frame in report.frames]
    forced = 0 if report.lite else report.part("settings").get("force_listen_count", _FORCED_FRAMES)
    free = talks[forced:]
    if not any(talks) and not report.chunks:
        yield finding("never_speaks")
    elif (len(talks) > 1 and all(talks)) or (len(free) >= _FEW and all(free)):
        yield finding("never_listens")
    input_s = len(talks) * report.frame_ms / 1000
    if not report.lite and report.speech_s > 1.1 * input_s + 2:  # lite makes speech that an interruption discards
        yield finding("talks_too_much", speech_s=report.speech_s, input_s=input_s)
    if (interval := report.meta.get("stream_interval_ms") or 0) > 1000:
        yield finding("slow_pace", interval_ms=interval)


def _output(analysis: Analysis) -> Iterator[Finding]:
    report, turns = analysis.report, analysis.turns
    last_cut = max(report.interruptions, default=-1)  # it may have discarded any turn before it
    owed = [turn for turn in turns if _has_words(turn) and (turn.frames[0].push or 0) > last_cut]
    if report.speech_on and (count := sum(turn.seconds <= 0 for turn in owed)):
        yield finding("turn_without_audio", count=count)
    if count := sum(turn.seconds > 0 and all(map(is_silent, turn.chunks)) for turn in turns):
        yield finding("silent_audio", count=count)
    if stuck := next(filter(_is_stuck, turns), None):
        yield finding("stuck_output", text=stuck.text[-40:])
    if analysis.playback and analysis.playback.longest_gap_ms >= _AUDIBLE_GAP_MS:
        yield finding("playback_gap", ms=analysis.playback.longest_gap_ms)


def _has_words(turn: Turn) -> bool:
    return any(frame.text is None or frame.text.strip() for frame in turn.frames)


def _is_stuck(turn: Turn) -> bool:
    texts = [frame.text for frame in turn.frames if frame.text]
    levels = [chunk.rms for chunk in turn.chunks if chunk.rms and not is_silent(chunk)]
    repeats = (len(list(run)) for values in (texts, levels) for _, run in groupby(values))
    return max(repeats, default=0) >= _REPEATS or bool(_LOOP.search("".join(turn.text.split())))


def _timings(analysis: Analysis) -> Iterator[Finding]:
    report, pooled = analysis.report, analysis.pooled
    wavs = [record for record in report.timing if record.get("event") == "t2w" and figure(record, "duration_ms")]
    if report.unreadable_lines:
        yield finding("unreadable_lines", count=report.unreadable_lines)
    if report.timing_only and not wavs:
        yield finding("never_speaks")
    if not report.timing_only and not report.own and len(wavs) > len(report.chunks):
        yield finding("late_chunks", count=len(wavs) - len(report.chunks))
    if any(wav.get("src_cnt") is None for wav in wavs) or (pooled and len(pooled.frames) == 1 and len(wavs) > 2):
        yield finding("misattributed_audio")
    if not pooled:
        return
    if count := sum(not cost.has_chunk for cost in pooled.frames):
        yield finding("untimed_frames", count=count)
    if free := [stage for stage in pooled.stage_rtf if not any(cost.stage_ms[stage] for cost in pooled.frames)]:
        yield finding("untimed_stages", stages=", ".join(free))
    if any(len(records) > 1 for records in by_frame(report.timing, "chunk").values()):
        yield finding("repeated_frames")
