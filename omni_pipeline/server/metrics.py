"""What `/metrics` shows. Stage times come from the timeline, like every other report's."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector

from omni_pipeline.runtime.timeline import Span

Batches = Callable[[], Mapping[str, Mapping[int, int]]]  # for each stage, how many there have been of each size

_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 0.75, 1, 1.5, 2.5, 5, 10, 30)


class Metrics:
    """Of any server, with replicas or without."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.ready = Gauge("omni_ready", "1 while the engine is loaded and alive", registry=registry)
        self.seats = Gauge("omni_seats", "Conversations that can be held at once", registry=registry)
        self.active = Gauge("omni_conversation_active", "Seats that are taken", registry=registry)
        self.waiting = Gauge("omni_requests_waiting", "Turn-based requests that wait for a seat", registry=registry)
        self.refused = Counter("omni_refused", "Clients turned away for want of a seat", registry=registry)


class EngineMetrics(Metrics):
    """Of a process that has an engine."""

    def __init__(self) -> None:
        super().__init__()
        registry = self.registry
        self.load = Gauge("omni_load_seconds", "Time to load and warm up the engine", registry=registry)
        self.conversations = Counter("omni_conversations", "Conversations begun", registry=registry)
        self.failures = Counter("omni_failures", "Conversations that a stage ended", ["stage"], registry=registry)
        self.frames = Counter("omni_frames", "Frames, by the model's decision", ["state"], registry=registry)
        self.dropped = Counter("omni_dropped", "Live frames and pictures lost to overload", ["what"], registry=registry)
        self.input = Counter("omni_input_seconds", "Duplex input that was answered or dropped", registry=registry)
        self.late = Counter("omni_late_seconds", "Duplex input answered over 1 s late, or dropped", registry=registry)
        self.interruptions = Counter("omni_interruptions", "Times that speech was cut off", registry=registry)
        self.speech = Counter("omni_speech_seconds", "Speech made", registry=registry)
        self.queue = Gauge("omni_queue_items", "Items at a stage, waiting or in work", ["stage"], registry=registry)
        self._stages = Counter("omni_stage_seconds", "A stage's time, by kind", ["stage", "kind"], registry=registry)
        self.queued = self._histogram("omni_seat_wait_seconds", "A turn-based request's wait for a seat")
        self.start = self._histogram("omni_start_seconds", "Time to begin a conversation")
        self.step = self._histogram("omni_step_seconds", "From input to decision")

    def span(self, span: Span) -> None:
        if span.stage != "input":
            self._stages.labels(span.stage, span.kind).inc(max(span.ms, 0) / 1000)

    def show_batches(self, batches: Batches) -> None:
        self.registry.register(_BatchCollector(batches))

    def _histogram(self, name: str, meaning: str) -> Histogram:
        return Histogram(name, meaning, registry=self.registry, buckets=_BUCKETS)


class _BatchCollector(Collector):
    def __init__(self, batches: Batches) -> None:
        self._batches = batches

    def collect(self) -> Iterator[CounterMetricFamily]:
        family = CounterMetricFamily("omni_batches", "Passes over a stage's weights", labels=["stage", "size"])
        for stage, counts in self._batches().items():
            for size, count in sorted(counts.items()):
                family.add_metric([stage, str(size)], count)
        yield family
