"""Two runs, or two sets of runs, figure by figure."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from statistics import fmean
from typing import NamedTuple

from omni_pipeline.errors import OmniError
from omni_pipeline.perf.analysis import Analysis
from omni_pipeline.perf.noise import margin, paired_margin
from omni_pipeline.perf.report import Report

# The least difference that counts. One run's frames share whatever slowed that run, so their spread understates it.
_FLOOR_OF_SETS, _FLOOR_OF_ONE_RUN, _FLOOR_MS = 0.01, 0.05, 1.0
_LARGE_CHANGE = 0.25  # a few scattered frames cannot show that so much is noise


class Measure(NamedTuple):
    value: float | None
    samples: Sequence[float] = ()  # within the run: a value for each frame or turn


class Row(NamedTuple):
    figure: str
    stage: str | None
    a: float
    b: float
    noise: float | None  # None: there is nothing to estimate it from
    result: str  # lower, higher, within_noise or needs_repeats; lower is better in every row


@dataclass(frozen=True)
class Comparison:
    a: Sequence[Analysis]
    b: Sequence[Analysis]
    unlike: dict[str, list[str]]  # what makes the comparison unfair, with the values met
    changed: dict[str, list[str]]  # settings, hosts and versions
    rows: list[Row]


def compare(a: Sequence[Analysis], b: Sequence[Analysis], allow_unlike: bool = False) -> Comparison:
    reports = [run.report for run in (*a, *b)]
    if len({report.lite for report in reports}) > 1:
        raise OmniError(
            "lite and MiniCPM-o are unlike engines that do different work: their figures cannot be compared"
        )
    unlike = _differences(reports, _identity)
    if unlike and not allow_unlike:
        found = "; ".join(f"{name}: {' against '.join(values)}" for name, values in unlike.items())
        raise OmniError(f"these runs are unlike ({found}): pass --allow-unlike to compare them all the same")
    first, second = ([dict(_measures(run)) for run in side] for side in (a, b))
    rows = []
    for key in first[0]:
        sides = [[run.get(key, Measure(None)) for run in side] for side in (first, second)]
        if all(measure.value is not None for side in sides for measure in side):
            rows.append(_row(*key, *sides))
    if not rows:
        raise OmniError("these runs have no figure in common")
    return Comparison(a, b, unlike, _differences(reports, _conditions), rows)


def _differences(reports: Sequence[Report], describe: Callable[[Report], Mapping[str, object]]) -> dict[str, list[str]]:
    """What a report does not say cannot differ."""
    met: dict[str, dict[str, None]] = {}
    for report in reports:
        for name, value in describe(report).items():
            if value is not None:
                met.setdefault(name, {})[str(value)] = None
    return {name: list(values) for name, values in met.items() if len(values) > 1}


def _identity(report: Report) -> dict[str, object]:
    if report.timing_only:
        return {"format": "stage timings", "frames": sum(record["event"] == "chunk" for record in report.timing)}
    facts, model = report.part("facts"), report.meta.get("llm_path")
    return {
        "format": "report",
        "engine": report.engine,
        "model": model and PurePath(str(model)).name,
        **{name: facts.get(name) for name in ("backend", "weights", "llm size")},
        "input": (report.own and (report.part("input").get("digest") or f"live, in {report.path}")) or None,
        "frames": report.own.get("frames_expected") or len(report.frames),
        **{name: report.meta.get(name) for name in ("stream_interval_ms", "media_type")},
        "use_tts": report.speech_on,
    }


def _conditions(report: Report) -> dict[str, object]:
    # The stages' placement is taken as it turned out, in place of the settings that asked for it.
    tree = report.part("settings") | {name: report.part(name) for name in ("stages", "host", "versions")}
    return dict(_leaves(tree)) | {"speech_sha256": str(report.own.get("speech_sha256") or "")[:12] or None}


def _leaves(tree: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield prefix + key, "-" if value is None else str(value)


def _measures(run: Analysis) -> Iterator[tuple[tuple[str, str | None], Measure]]:
    scored = run.pooled.scored if run.pooled else []
    if run.pooled:
        yield ("pooled_rtf", None), Measure(run.pooled.rtf, [cost.compute_ms / cost.audio_ms for cost in scored])
        for name, share in run.pooled.stage_rtf.items():
            yield ("share", name), Measure(share, [cost.stage_ms[name] / cost.audio_ms for cost in scored])
    yield ("compute_rtf", None), Measure(run.compute_rtf)
    for name, stage in run.stages.items() if run.report.spans else ():
        if count := len(stage.frame_ms):
            yield ("compute_ms", name), Measure(stage.compute_ms / count, stage.frame_ms)
            yield ("wait_ms", name), Measure((stage.wait_ms or 0) / count)
            yield ("blocked_ms", name), Measure((stage.blocked_ms or 0) / count)
    if upstream := run.upstream:
        decisions = [frame.total for frame in run.report.frames if frame.total is not None]
        waits = [turn.first_audio_ms for turn in run.turns if turn.first_audio_ms is not None]
        yield ("llm_p50_ms", None), Measure(upstream.llm_p50_ms, decisions)
        yield ("llm_p95_ms", None), Measure(upstream.llm_p95_ms)
        yield ("heard_p50_ms", None), Measure(run.first_audio.p50_ms, waits)
        yield ("buffer_ms", None), Measure(run.playback.buffer_ms if run.playback else None)
        yield ("tts_rtf", None), Measure(upstream.tts_rtf)
        yield ("e2e_rtf", None), Measure(upstream.e2e_rtf)


def _row(figure: str, stage: str | None, first: Sequence[Measure], second: Sequence[Measure]) -> Row:
    values = [[measure.value or 0.0 for measure in side] for side in (first, second)]
    a, b = map(fmean, values)
    repeated = min(map(len, values)) > 1
    floor = max((_FLOOR_OF_SETS if repeated else _FLOOR_OF_ONE_RUN) * abs(a), _FLOOR_MS * figure.endswith("_ms"))
    if not repeated:
        values = [[sample for measure in side for sample in measure.samples] for side in (first, second)]
    if min(map(len, values)) < 2:
        return Row(figure, stage, a, b, None, "within_noise" if abs(b - a) <= floor else "needs_repeats")
    paired = not repeated and len(values[0]) == len(values[1])
    noise = max((paired_margin if paired else margin)(*values), floor)
    if not repeated and max(_LARGE_CHANGE * abs(a), floor) < abs(b - a) <= noise:
        return Row(figure, stage, a, b, noise, "needs_repeats")
    return Row(figure, stage, a, b, noise, "within_noise" if abs(b - a) <= noise else "lower" if b < a else "higher")
