"""Two runs, or two sets of runs, figure by figure."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import PurePath
from statistics import fmean
from typing import NamedTuple

from omni_pipeline.errors import OmniError
from omni_pipeline.perf.analysis import Analysis
from omni_pipeline.perf.noise import margin, paired_margin
from omni_pipeline.perf.report import Report

# The least difference that counts. One run's frames share whatever slowed that run, so their spread understates it.
_FLOOR_OF_SETS = 0.01
_FLOOR_OF_ONE_RUN = 0.05
_FLOOR_MS = 1.0
_LARGE_CHANGE = 0.25  # a few scattered frames cannot show that so much is noise
_OF_THE_INPUT = ("input", "frames")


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


class Comparison(NamedTuple):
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
        raise _refusal(unlike, "compare")
    measured = [dict(_measures(run)) for run in (*a, *b)]
    rows = []
    for figure, stage in measured[0]:
        measures = [run.get((figure, stage), Measure(None)) for run in measured]
        if all(measure.value is not None for measure in measures):
            rows.append(_row(figure, stage, measures[: len(a)], measures[len(a) :]))
    if not rows:
        raise OmniError("these runs have no figure in common")
    return Comparison(a, b, unlike, _differences(reports, _conditions), rows)


def unlike_engines(reports: Sequence[Report], allow_unlike: bool) -> dict[str, list[str]]:
    """How runs differ in more than their input."""
    unlike = {name: values for name, values in _differences(reports, _identity).items() if name not in _OF_THE_INPUT}
    if unlike and not allow_unlike:
        raise _refusal(unlike, "pool")
    return unlike


def _refusal(unlike: Mapping[str, list[str]], action: str) -> OmniError:
    found = "; ".join(f"{name}: {' against '.join(values)}" for name, values in unlike.items())
    return OmniError(f"these runs are unlike ({found}): pass --allow-unlike to {action} them all the same")


def _differences(reports: Sequence[Report], describe: Callable[[Report], Mapping[str, object]]) -> dict[str, list[str]]:
    """The names whose values differ, with those values. What a report does not say cannot differ."""
    met: dict[str, dict[str, None]] = {}
    for report in reports:
        for name, value in describe(report).items():
            if value is not None:
                met.setdefault(name, {})[str(value)] = None
    return {name: list(values) for name, values in met.items() if len(values) > 1}


def _identity(report: Report) -> dict[str, object]:
    if report.timing_only:
        return {"format": "stage timings", "frames": sum(record["event"] == "chunk" for record in report.timing)}
    model = report.meta.get("llm_path")
    digest = report.part("input").get("digest") or f"live, in {report.path}"
    return {
        "format": "report",
        "engine": report.engine,
        "model": model and PurePath(str(model)).name,
        **report.traits,
        "input": digest if report.own else None,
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
    """Each figure of a run, under its name and its stage."""
    if run.pooled:
        scored = run.pooled.scored
        yield ("pooled_rtf", None), Measure(run.pooled.rtf, [cost.compute_ms / cost.audio_ms for cost in scored])
        for name, share in run.pooled.stage_rtf.items():
            yield ("share", name), Measure(share, [cost.stage_ms[name] / cost.audio_ms for cost in scored])
    yield ("compute_rtf", None), Measure(run.compute_rtf)
    for name, stage in run.stages.items():
        if run.report.spans and (count := len(stage.frame_ms)):
            yield ("compute_ms", name), Measure(stage.compute_ms / count, stage.frame_ms)
            yield ("wait_ms", name), Measure((stage.wait_ms or 0) / count)
            yield ("blocked_ms", name), Measure((stage.blocked_ms or 0) / count)
    upstream = run.upstream
    if not upstream:
        return
    if not run.report.unpaced:  # or else it would measure the depth of the queues
        decisions = [frame.total for frame in run.report.frames if frame.total is not None]
        yield ("llm_p50_ms", None), Measure(upstream.llm_p50_ms, decisions)
        yield ("llm_p95_ms", None), Measure(upstream.llm_p95_ms)
    if run.has_first_audio:
        waits = [turn.first_audio_ms for turn in run.turns if turn.first_audio_ms is not None]
        yield ("heard_p50_ms", None), Measure(run.first_audio.p50_ms, waits)
    yield ("buffer_ms", None), Measure(run.playback.buffer_ms if run.playback else None)
    yield ("tts_rtf", None), Measure(upstream.tts_rtf)
    yield ("e2e_rtf", None), Measure(upstream.e2e_rtf)


def _row(figure: str, stage: str | None, first: Sequence[Measure], second: Sequence[Measure]) -> Row:
    a = fmean(measure.value or 0.0 for measure in first)
    b = fmean(measure.value or 0.0 for measure in second)
    repeated = len(first) > 1 and len(second) > 1
    floor = abs(a) * (_FLOOR_OF_SETS if repeated else _FLOOR_OF_ONE_RUN)
    if figure.endswith("_ms"):
        floor = max(floor, _FLOOR_MS)
    if repeated:
        values = [[measure.value or 0.0 for measure in side] for side in (first, second)]
    else:
        values = [[sample for measure in side for sample in measure.samples] for side in (first, second)]
    change = abs(b - a)
    if min(map(len, values)) < 2:
        return Row(figure, stage, a, b, None, "within_noise" if change <= floor else "needs_repeats")
    paired = not repeated and len(values[0]) == len(values[1])
    noise = max(paired_margin(*values) if paired else margin(*values), floor)
    if change > noise:
        return Row(figure, stage, a, b, noise, "lower" if b < a else "higher")
    unclear = not repeated and change > max(_LARGE_CHANGE * abs(a), floor)
    return Row(figure, stage, a, b, noise, "needs_repeats" if unclear else "within_noise")
