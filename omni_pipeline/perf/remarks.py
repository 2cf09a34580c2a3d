"""What a reader should know before trusting a run's figures, and the limits that fail a CI job."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import Any

from omni_pipeline.perf.analysis import Analysis
from omni_pipeline.perf.pooled import by_frame, figure
from omni_pipeline.perf.turns import SpokenTurn, is_silent

LIMIT_EXIT_CODE = 4  # upstream's verdicts have 0, 2 and 3
LIMITS = {
    "--max-rtf": "pooled RTF; for lite, compute RTF; for a report with no stage times, e2e RTF",
    "--max-decision-ms": "P95 from a frame's push to its decision",
    "--max-first-audio-ms": "P95 of first audio, over every turn",
    "--max-gap-ms": "longest playback gap",
}
_FORCED_FRAMES = 3  # upstream listens to these whatever the model wants
_FEW = 5  # frames or turns: too few to judge by
AUDIBLE_GAP_MS = 250  # a turn's first chunk is 160 ms short of a frame, which leaves a smaller gap on any host
_REPEATS = 6  # of one frame's text, or of one chunk's level
_LOOP = re.compile(r"(.{1,8}?)\1{15}")


class Remark:
    """A warning, a note, a broken limit or a reason. Its code is stable, and is the key of its wording."""

    def __init__(self, code: str, **values: Any) -> None:
        self.code = code
        self.values = values


def warnings(analysis: Analysis) -> list[Remark]:
    """Faults of the run, and what makes its figures look better than it was. `--strict` fails on any."""
    if analysis.report.timing_only:
        return [*_ending(analysis), *_timings(analysis), *_voiding(analysis)]
    return [*_ending(analysis), *_behaviour(analysis), *_output(analysis), *_timings(analysis), *_voiding(analysis)]


def notes(analysis: Analysis) -> Iterator[Remark]:
    """Limits of the measurement, which are no fault of the run."""
    report = analysis.report
    upstream = analysis.upstream
    if report.seeded:
        yield Remark("seeded")
    if report.lite:
        yield Remark("lite")
    if report.unpaced:
        yield Remark("unpaced")
    if not report.speech_on:
        yield Remark("speech_off")
    if upstream and not report.own:
        yield Remark("timing_beside" if report.timing else "no_stage_times")
    if upstream and upstream.audio_turns > upstream.matched_turns:
        yield Remark("unmatched_audio", count=upstream.audio_turns - upstream.matched_turns)
    if 0 < analysis.first_audio.turns < _FEW:
        yield Remark("few_turns", count=analysis.first_audio.turns)
    if analysis.pooled and not analysis.pooled.core:
        yield Remark("no_core_frames")
    elif analysis.pooled:
        core = analysis.pooled.core
        if len(core) < _FEW:
            yield Remark("few_core_frames", count=len(core))
        lengths = [cost.audio_ms for cost in core]
        if max(lengths) - min(lengths) > 1 or any(cost.wavs > 1 for cost in core):
            yield Remark("uneven_core_frames")
    if analysis.validity and report.skips_spare_code:
        yield Remark("no_spare_code")
    if analysis.validity and analysis.validity.unchecked and report.timing_only:
        yield Remark("judge_unchecked", codes=", ".join(analysis.validity.unchecked))


def broken_limits(analysis: Analysis, limits: Mapping[str, float], strict: bool) -> Iterator[Remark]:
    """The limits that a run breaks. A figure that it lacks breaks its limit, or an idle run would pass them all."""
    figures = {
        "--max-rtf": analysis.rtf,
        "--max-decision-ms": ("llm_p95_ms", analysis.upstream.llm_p95_ms if analysis.upstream else None),
        "--max-first-audio-ms": ("heard_p95_ms", analysis.first_audio.p95_ms),
        "--max-gap-ms": ("longest_gap_ms", analysis.playback.longest_gap_ms if analysis.playback else None),
    }
    for flag, limit in limits.items():
        yield from broken_limit(flag, limit, *figures[flag])
    if strict and (found := warnings(analysis)):
        yield Remark("strict", codes=", ".join(each.code for each in found))


def broken_limit(flag: str, limit: float, name: str, value: float | None) -> Iterator[Remark]:
    if value is None or value > limit:
        code = "limit_unmeasured" if value is None else "limit_exceeded"
        yield Remark(code, flag=flag, limit=limit, figure=name, value=value)


def _voiding(analysis: Analysis) -> Iterator[Remark]:
    if not analysis.validity:
        return
    for code, faults in (("judge_invalid", analysis.validity.invalid), ("judge_late", analysis.validity.late)):
        if faults:
            yield Remark(code, faults="; ".join(_at_frames(check, frames) for check, frames in faults.items()))


def _at_frames(check: str, frames: list[int]) -> str:
    named = [f"#{number}" for number in frames[:_FEW]]
    if len(frames) > _FEW:
        named.append(f"(+{len(frames) - _FEW})")
    return " ".join([check, *named])


def _ending(analysis: Analysis) -> Iterator[Remark]:
    own = analysis.report.own
    if own.get("status", "complete") != "complete":
        yield Remark("ended_early", done=analysis.frames.done, why=own.get("error") or own["status"])
    if count := analysis.frames.dropped:
        yield Remark("dropped_frames", count=count)
    if pictures := own.get("pictures_dropped"):
        yield Remark("dropped_pictures", count=pictures)
    if count := analysis.frames.failed:
        yield Remark("failed_frames", count=count)


def _behaviour(analysis: Analysis) -> Iterator[Remark]:
    report = analysis.report
    talks = [frame.talks for frame in report.frames]
    forced = 0 if report.lite else report.part("settings").get("force_listen_count", _FORCED_FRAMES)
    free = talks[forced:]
    if not any(talks) and not report.chunks:
        yield Remark("never_speaks")
    elif (len(talks) > 1 and all(talks)) or (len(free) >= _FEW and all(free)):
        yield Remark("never_listens")
    input_s = len(talks) * report.frame_ms / 1000
    if not report.lite and report.speech_s > 1.1 * input_s + 2:  # lite makes speech that an interruption discards
        yield Remark("talks_too_much", speech_s=report.speech_s, input_s=input_s)


def _output(analysis: Analysis) -> Iterator[Remark]:
    turns = analysis.turns
    # An interruption may have discarded any turn before it.
    last_cut = max((cut.time for cut in analysis.report.interruptions), default=-1)
    owed = [turn for turn in turns if _has_words(turn) and (turn.frames[0].push or 0) > last_cut]
    if analysis.report.speech_on and (count := sum(turn.seconds <= 0 for turn in owed)):
        yield Remark("turn_without_audio", count=count)
    if count := sum(turn.seconds > 0 and all(map(is_silent, turn.chunks)) for turn in turns):
        yield Remark("silent_audio", count=count)
    if stuck := next(filter(_is_stuck, turns), None):
        yield Remark("stuck_output", text=stuck.text[-40:])
    if analysis.playback and analysis.playback.longest_gap_ms >= AUDIBLE_GAP_MS:
        yield Remark("playback_gap", ms=analysis.playback.longest_gap_ms)


def _has_words(turn: SpokenTurn) -> bool:
    return any(frame.text is None or frame.text.strip() for frame in turn.frames)


def _is_stuck(turn: SpokenTurn) -> bool:
    texts = [frame.text for frame in turn.frames if frame.text]
    levels = [chunk.rms for chunk in turn.chunks if chunk.rms and not is_silent(chunk)]
    repeats = (len(list(run)) for values in (texts, levels) for _, run in groupby(values))
    return max(repeats, default=0) >= _REPEATS or bool(_LOOP.search("".join(turn.text.split())))


def _timings(analysis: Analysis) -> Iterator[Remark]:
    report = analysis.report
    pooled = analysis.pooled
    wavs = [record for record in report.timing if record.get("event") == "t2w" and figure(record, "duration_ms")]
    if (report.interval_ms or 0) > 1000:
        yield Remark("slow_pace", interval_ms=report.interval_ms)
    if report.unreadable_lines:
        yield Remark("unreadable_lines", count=report.unreadable_lines)
    if report.timing_only and not wavs:
        yield Remark("never_speaks")
    if not report.timing_only and not report.own and len(wavs) > len(report.chunks):
        yield Remark("late_chunks", count=len(wavs) - len(report.chunks))
    if any(wav.get("src_cnt") is None for wav in wavs) or (pooled and len(pooled.frames) == 1 and len(wavs) > 2):
        yield Remark("misattributed_audio")
    if not pooled:
        return
    if count := sum(not cost.has_chunk for cost in pooled.frames):
        yield Remark("untimed_frames", count=count)
    if free := [stage for stage in pooled.stage_rtf if not any(cost.stage_ms[stage] for cost in pooled.frames)]:
        yield Remark("untimed_stages", stages=", ".join(free))
    if any(len(records) > 1 for records in by_frame(report.timing, "chunk").values()):
        yield Remark("repeated_frames")
