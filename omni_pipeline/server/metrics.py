"""What `/metrics` shows. Stage times come from the timeline, like every other report's."""

from __future__ import annotations

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from omni_pipeline.runtime.timeline import Span

_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 0.75, 1, 1.5, 2.5, 5, 10, 30)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.ready = Gauge("omni_ready", "1 while the engine is loaded and alive", registry=registry)
        self.load = Gauge("omni_load_seconds", "Time to load and warm up the engine", registry=registry)
        self.active = Gauge("omni_conversation_active", "1 while a client holds the engine", registry=registry)
        self.conversations = Counter("omni_conversations", "Conversations begun", registry=registry)
        self.refused = Counter("omni_refused", "Clients turned away because of another", registry=registry)
        self.failures = Counter("omni_failures", "Conversations that a stage ended", ["stage"], registry=registry)
        self.frames = Counter("omni_frames", "Frames, by the model's decision", ["state"], registry=registry)
        self.dropped = Counter("omni_dropped", "Live frames and pictures lost to overload", ["what"], registry=registry)
        self.interruptions = Counter("omni_interruptions", "Times that speech was cut off", registry=registry)
        self.speech = Counter("omni_speech_seconds", "Speech made", registry=registry)
        self.queue = Gauge("omni_queue_items", "Items at a stage, waiting or in work", ["stage"], registry=registry)
        self._stages = Counter("omni_stage_seconds", "Compute, wait or blocked", ["stage", "kind"], registry=registry)
        self.start = Histogram(
            "omni_start_seconds", "Time to begin a conversation", registry=registry, buckets=_BUCKETS
        )
        self.step = Histogram("omni_step_seconds", "From input to decision", registry=registry, buckets=_BUCKETS)

    def span(self, span: Span) -> None:
        if span.stage != "input":
            self._stages.labels(span.stage, span.kind).inc(max(span.ms, 0) / 1000)
