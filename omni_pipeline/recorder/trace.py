"""Spans as Chrome trace events, which Perfetto opens."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from omni_pipeline.runtime.timeline import Span


class Trace:
    """A track for each stage. Queue waits overlap one another, so they are asynchronous slices."""

    def __init__(self, stages: Iterable[str]) -> None:
        self._tracks = {name: number for number, name in enumerate(["input", *stages], 1)}
        self._waits = 0

    def header(self) -> Iterator[dict[str, Any]]:
        yield {"ph": "M", "pid": 1, "name": "process_name", "args": {"name": "omni_pipeline"}}
        for name, track in self._tracks.items():
            yield {"ph": "M", "pid": 1, "tid": track, "name": "thread_name", "args": {"name": name}}
            yield {"ph": "M", "pid": 1, "tid": track, "name": "thread_sort_index", "args": {"sort_index": track}}

    def events(self, span: Span) -> Iterator[dict[str, Any]]:
        start, end = round(span.start_ms * 1000), round(span.end_ms * 1000)
        event: dict[str, Any] = {
            "pid": 1,
            "tid": self._tracks[span.stage],
            "cat": span.kind,
            "args": {"frame": span.frame},
        }
        if span.kind == "wait":
            self._waits += 1
            event |= {"name": f"{span.stage} queue", "id": self._waits}
            yield event | {"ph": "b", "ts": start}
            yield event | {"ph": "e", "ts": end}
        else:
            lap = "" if span.label in ("result", "end") else f" {span.label}"
            name = "blocked" if span.kind == "blocked" else span.stage + lap
            yield event | {"ph": "X", "ts": start, "dur": end - start, "name": name}
