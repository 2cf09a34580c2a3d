"""The figures and the verdict of llama.cpp-omni's analyser, with its blind spots left as they are."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from itertools import groupby
from statistics import fmean
from typing import NamedTuple

from omni_pipeline.errors import OmniError
from omni_pipeline.perf.report import Chunk, FrameRecord, Report

EXIT_CODES = {"pass": 0, "fail": 2, "incomplete": 3}


class Upstream(NamedTuple):
    """Upstream's figures of one run. None means not defined, and in `checks` it means skipped."""

    llm_p50_ms: float | None
    llm_p95_ms: float | None
    llm_max_ms: float | None
    llm_mean_decode_ms: float | None
    first_audio_p50_ms: float | None
    first_audio_p95_ms: float | None
    decision_to_audio_p50_ms: float | None
    decision_to_audio_p95_ms: float | None
    tts_rtf: float | None
    e2e_rtf: float | None
    chunk_min_s: float | None
    chunk_p50_s: float | None
    chunk_max_s: float | None
    speak_turns: int
    audio_turns: int
    matched_turns: int
    interval_ms: float
    checks: dict[str, bool | None]
    verdict: str
    exit_code: int


def percentile(values: Sequence[float], percent: float) -> float | None:
    if not values:
        return None
    ordered = sorted(values)
    below, part = divmod((len(ordered) - 1) * (percent / 100), 1)
    return ordered[int(below)] * (1 - part) + ordered[min(int(below) + 1, len(ordered) - 1)] * part


def audio_turns(chunks: Sequence[Chunk]) -> list[list[Chunk]]:
    numbered = all(chunk.turn is not None for chunk in chunks)
    turns: dict[int | None, list[Chunk]] = {}
    finals = 0
    for chunk in chunks:
        turns.setdefault(chunk.turn if numbered else finals, []).append(chunk)
        finals += chunk.final
    return list(turns.values())


def partners(report: Report, spoken: list[list[FrameRecord]], heard: list[list[Chunk]]) -> list[list[FrameRecord]]:
    """For each audio turn, the frames of the latest unclaimed speak turn that began before it, or no frames."""
    waiting = deque(spoken)
    found = []
    for chunks in heard:
        partner = []
        while waiting and _needed(report, waiting[0][0], "t_push_ms") <= chunks[0].complete:
            partner = waiting.popleft()
        found.append(partner)
    return found


def upstream_figures(report: Report, interval_ms: float | None = None) -> Upstream:
    interval = report.meta.get("stream_interval_ms") if interval_ms is None else interval_ms
    if not interval or interval < 0:
        interval = 1000
    totals = [frame.total for frame in report.frames if frame.total is not None]
    spoken = [list(run) for speaks, run in groupby(report.frames, lambda frame: frame.speak) if speaks]
    heard = audio_turns(report.chunks)
    matched = partners(report, spoken, heard)

    from_push, from_decision, tts, e2e = [], [], [], []
    for frames, chunks in zip(matched, heard, strict=True):
        if not frames or not report.speech_on:
            continue
        push = _needed(report, frames[0], "t_push_ms")
        done = _needed(report, frames[0], "t_done_ms")
        first, last = chunks[0].complete, chunks[-1].complete
        from_push.append(first - push)
        from_decision.append(first - done)
        if (seconds := sum(chunk.seconds for chunk in chunks)) > 0:
            tts.append(max((last - min(done, first)) / 1000, 1e-6) / seconds)
            e2e.append(max((last - push) / 1000, 1e-6) / seconds)

    judged = {
        "llm": (percentile(totals, 95), interval),
        "first_audio": (percentile(from_push, 95), interval),
        "tts_rtf": (_mean(tts), 1.0),
    }
    checks = {name: None if value is None else value < bound for name, (value, bound) in judged.items()}
    verdict = "pass" if tts else "incomplete"
    if False in checks.values():
        verdict = "fail"
    lengths = [chunk.seconds for chunk in report.chunks]
    return Upstream(
        llm_p50_ms=percentile(totals, 50),
        llm_p95_ms=percentile(totals, 95),
        llm_max_ms=max(totals, default=None),
        llm_mean_decode_ms=_mean([frame.decode for frame in report.frames if frame.decode is not None]),
        first_audio_p50_ms=percentile(from_push, 50),
        first_audio_p95_ms=percentile(from_push, 95),
        decision_to_audio_p50_ms=percentile(from_decision, 50),
        decision_to_audio_p95_ms=percentile(from_decision, 95),
        tts_rtf=_mean(tts),
        e2e_rtf=_mean(e2e),
        chunk_min_s=min(lengths, default=None),
        chunk_p50_s=percentile(lengths, 50),
        chunk_max_s=max(lengths, default=None),
        speak_turns=len(spoken),
        audio_turns=len(heard),
        matched_turns=len(matched) - matched.count([]),
        interval_ms=interval,
        checks=checks,
        verdict=verdict,
        exit_code=EXIT_CODES[verdict],
    )


def _mean(values: Sequence[float]) -> float | None:
    return fmean(values) if values else None


def _needed(report: Report, frame: FrameRecord, key: str) -> float:
    value = frame.push if key == "t_push_ms" else frame.done
    if value is None:
        raise OmniError(f"{report.path}: frame {frame.number} opens a turn, but has no {key}")
    return value
