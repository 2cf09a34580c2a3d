"""The figures and the verdict of llama.cpp-omni's analyser, with its blind spots left as they are."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from statistics import fmean
from typing import NamedTuple

from omni_pipeline.errors import OmniError
from omni_pipeline.perf.report import Chunk, Frame, Report

EXIT_CODES = {"pass": 0, "fail": 2, "incomplete": 3}


class Pair(NamedTuple):
    frames: list[Frame]
    chunks: list[Chunk]


@dataclass(frozen=True)
class Upstream:
    """None means not defined. In `checks` it means skipped."""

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


def match(report: Report, spoken: Sequence[list[Frame]], heard: Sequence[list[Chunk]]) -> Iterator[Pair]:
    """Each audio turn goes with the latest unclaimed speak turn that began before it."""
    waiting = deque(spoken)
    for chunks in heard:
        partner = None
        while waiting and _needed(report, waiting[0][0], "t_push_ms") <= chunks[0].complete:
            partner = waiting.popleft()
        if partner:
            yield Pair(partner, chunks)


def upstream_figures(report: Report, interval_ms: float | None = None) -> Upstream:
    interval = report.meta.get("stream_interval_ms") if interval_ms is None else interval_ms
    interval = interval if interval and interval > 0 else 1000
    totals = [frame.total for frame in report.frames if frame.total is not None]
    spoken = [list(run) for speaks, run in groupby(report.frames, lambda frame: frame.speak) if speaks]
    heard = audio_turns(report.chunks)
    pairs = list(match(report, spoken, heard))

    from_push, from_decision, tts, e2e = [], [], [], []
    for frames, chunks in pairs if report.speech_on else ():
        push, done = (_needed(report, frames[0], key) for key in ("t_push_ms", "t_done_ms"))
        first, last, seconds = chunks[0].complete, chunks[-1].complete, sum(chunk.seconds for chunk in chunks)
        from_push.append(first - push)
        from_decision.append(first - done)
        if seconds > 0:
            tts.append(max((last - min(done, first)) / 1000, 1e-6) / seconds)
            e2e.append(max((last - push) / 1000, 1e-6) / seconds)

    llm_p95, first_p95, tts_rtf = percentile(totals, 95), percentile(from_push, 95), _mean(tts)
    bounds = {"llm": (llm_p95, interval), "first_audio": (first_p95, interval), "tts_rtf": (tts_rtf, 1.0)}
    checks = {name: None if value is None else value < bound for name, (value, bound) in bounds.items()}
    verdict = "fail" if False in checks.values() else "incomplete" if tts_rtf is None else "pass"
    lengths = [chunk.seconds for chunk in report.chunks]
    return Upstream(
        llm_p50_ms=percentile(totals, 50),
        llm_p95_ms=llm_p95,
        llm_max_ms=max(totals, default=None),
        llm_mean_decode_ms=_mean([frame.decode for frame in report.frames if frame.decode is not None]),
        first_audio_p50_ms=percentile(from_push, 50),
        first_audio_p95_ms=first_p95,
        decision_to_audio_p50_ms=percentile(from_decision, 50),
        decision_to_audio_p95_ms=percentile(from_decision, 95),
        tts_rtf=tts_rtf,
        e2e_rtf=_mean(e2e),
        chunk_min_s=min(lengths, default=None),
        chunk_p50_s=percentile(lengths, 50),
        chunk_max_s=max(lengths, default=None),
        speak_turns=len(spoken),
        audio_turns=len(heard),
        matched_turns=len(pairs),
        interval_ms=interval,
        checks=checks,
        verdict=verdict,
        exit_code=EXIT_CODES[verdict],
    )


def _mean(values: Sequence[float]) -> float | None:
    return fmean(values) if values else None


def _needed(report: Report, frame: Frame, key: str) -> float:
    value = frame.push if key == "t_push_ms" else frame.done
    if value is None:
        raise OmniError(f"{report.path}: frame {frame.number} opens a turn, but has no {key}")
    return value
