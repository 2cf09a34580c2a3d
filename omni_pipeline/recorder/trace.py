"""Spans as Chrome trace events, which Perfetto opens."""

from __future__ import annotations

from collections.abc import Iterable

from omni_pipeline.recorder.spool import Spool
from omni_pipeline.runtime.timeline import Span


class Trace:
    """Adds to `events` a track for each stage. Queue waits overlap one another, so they are asynchronous slices."""

    def __init__(self, stages: Iterable[str], events: Spool) -> None:
        self._tracks = {name: number for number, name in enumerate(["input", *stages], 1)}
        self._events = events
        self._waits = 0
        events.add({"ph": "M", "pid": 1, "name": "process_name", "args": {"name": "omni_pipeline"}})
        for name, track in self._tracks.items():
            events.add({"ph": "M", "pid": 1, "tid": track, "name": "thread_name", "args": {"name": name}})
            events.add({"ph": "M", "pid": 1, "tid": track, "name": "thread_sort_index", "args": {"sort_index": track}})

    def add(self, span: Span) -> None:
        start, end = round(span.start_ms * 1000), round(span.end_ms * 1000)
        track = self._tracks[span.stage]
        event: dict[str, object] = {"pid": 1, "tid": track, "cat": span.kind, "args": {"frame": span.frame}}
        if span.kind == "wait":
            self._waits += 1
            event |= {"name": f"{span.stage} queue", "id": self._waits}
            self._events.add(event | {"ph": "b", "ts": start})
            self._events.add(event | {"ph": "e", "ts": end})
        else:
            lap = "" if span.label in ("result", "end") else f" {span.label}"
            name = span.stage + lap if span.kind == "compute" else span.kind
            self._events.add(event | {"ph": "X", "ts": start, "dur": end - start, "name": name})
