"""How full each queue was, moment by moment."""

from __future__ import annotations

from collections import defaultdict

from omni_pipeline.perf.report import Report

_ON_TIME_MS = 5  # a frame that is pushed this soon after it was due has not queued


def stays(report: Report) -> dict[str, list[tuple[float, float]]]:
    """For each queue, when each item entered it and when the stage had finished with it.

    `input` holds the frames that were due and had no room. Without spans it holds those not yet decided.
    """
    if not report.spans:
        return {"input": [(f.push, f.done) for f in report.frames if f.push is not None and f.done is not None]}
    items: defaultdict[str, list[tuple[float, float]]] = defaultdict(list)
    for stage, kind, _, start, end, label in report.spans:
        if kind == "wait":
            if stage != "input" or end - start > _ON_TIME_MS:
                items[stage].append((start, end))
        elif kind != "batch" and label != "flushed" and items[stage]:
            items[stage][-1] = items[stage][-1][0], end
    return {stage: items[stage] for stage in ("input", *report.part("stages"))}


def depths(items: list[tuple[float, float]], end_ms: float, columns: int) -> list[int]:
    """The greatest depth within each of `columns` equal stretches of the run."""
    changes = sorted([(start, 1) for start, _ in items] + [(end, -1) for _, end in items])
    peaks = [0]
    depth = 0
    for time, change in changes:
        column = min(int(time / end_ms * columns), columns - 1)
        peaks += [depth] * (column + 1 - len(peaks))
        depth += change
        peaks[-1] = max(peaks[-1], depth)
    return peaks + [0] * (columns - len(peaks))
