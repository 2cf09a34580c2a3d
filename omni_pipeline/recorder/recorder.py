"""A conversation's five output files."""

from __future__ import annotations

import json
from collections import deque
from collections.abc import Mapping
from contextlib import ExitStack, closing

from omni_pipeline import Decision, Dropped, Engine, Event, Heard, Interrupted, Speech
from omni_pipeline.files import append_whole
from omni_pipeline.media.wav import WavWriter
from omni_pipeline.perf.reading import REPORT_VERSION, TIMING_NAME
from omni_pipeline.perf.report import Record
from omni_pipeline.recorder.destination import REPLY_NAME, TRANSCRIPT_NAME, Destination, writing
from omni_pipeline.recorder.host import describe_host, peak_memory_mb, unused_card, versions
from omni_pipeline.recorder.ledger import Ledger
from omni_pipeline.recorder.spool import Spool, write_json
from omni_pipeline.recorder.trace import Trace
from omni_pipeline.runtime.timeline import Span
from omni_pipeline.text import one_line

_ARRAYS = ("frames", "audio_chunks", "interruptions", "drops", "stage_timing", "spans")


class Recorder:
    """Writes a conversation down. The three streams are valid after every event, and `close` writes the rest."""

    def __init__(self, engine: Engine, destination: Destination, interval_ms: int, spans: deque[Span]) -> None:
        """The stages append to `spans`; the work on them is left to the thread that calls `record`."""
        self._destination = destination
        self._interval_ms = interval_ms
        self._settings = engine.settings
        self._engine = engine.describe()
        self._unused_card = unused_card(engine.settings)
        self._arrived = spans
        self.ledger = Ledger()
        self._turn_start = (-1, 0)  # the latest turn with speech, and its first sample in the file
        self._line: object = None  # whose turn the transcript's open line is
        self._unwritten = {TRANSCRIPT_NAME: "", TIMING_NAME: ""}
        with writing(destination.folder), ExitStack() as files:
            self._streams = files.enter_context(destination.begin())
            self._wav = WavWriter(self._streams[REPLY_NAME], self._engine["output_rate"])
            self._arrays = {name: files.enter_context(closing(Spool(destination.folder))) for name in _ARRAYS}
            self._events = files.enter_context(closing(Spool(destination.folder)))
            self._files = files.pop_all()
        self._trace = Trace(self._engine["stages"], self._events)

    def record(self, event: Event) -> Record | None:
        """Write an event down, and return its record in the perf report."""
        record = None
        with writing(self._destination.folder):
            self._take_spans()
            if isinstance(event, Decision):
                record = self.ledger.decision(event)
                self._arrays["frames"].add(record)
                self._transcribe("assistant", event.turn, event.text)
            elif isinstance(event, Heard):
                self._transcribe("user", event.turn, event.text)
            elif isinstance(event, Interrupted):
                self._cut(event)
            elif isinstance(event, Dropped):
                self._arrays["drops"].add(self.ledger.drop(event))
            elif isinstance(event, Speech):
                if event.turn != self._turn_start[0]:
                    self._turn_start = event.turn, self._wav.length
                record, timing = self.ledger.speech(event, self._wav.length)
                self._wav.append(event.samples)
                self._arrays["audio_chunks"].add(record)
                self._time(timing)
            self._write_lines()
            for spool in (*self._arrays.values(), self._events):
                spool.spill()
        return record

    def close(self, outcome: Mapping[str, object]) -> None:
        """`outcome` says what the input was and how the run ended."""
        with writing(self._destination.folder), self._files:
            self._take_spans()
            self._end_line()
            report = {"meta": self._meta(), "omni_pipeline": self._run(outcome), **self._arrays}
            self._destination.make_way(self._destination.report, self._destination.trace)  # --out-json may be shared
            try:
                write_json(self._destination.report, report)
            except OSError:
                self._events.close()  # on a full disk, the trace gives its room to the report
                write_json(self._destination.report, report)
                raise
            for spool in self._arrays.values():
                spool.close()
            self._write_lines()
            write_json(self._destination.trace, {"displayTimeUnit": "ms", "traceEvents": self._events})

    def _write_lines(self) -> None:
        for name, text in self._unwritten.items():
            if text:
                append_whole(self._streams[name], text.encode())
                self._unwritten[name] = ""

    def _take_spans(self) -> None:
        while self._arrived:
            span = self._arrived.popleft()
            row = [span.stage, span.kind, span.frame, round(span.start_ms, 3), round(span.end_ms, 3), span.label]
            self._arrays["spans"].add(row)
            self._trace.add(span)
            if timing := self.ledger.span(span):
                self._time(timing)

    def _cut(self, event: Interrupted) -> None:
        """Take out of the reply what was made but never played."""
        turn, start = self._turn_start
        heard = event.heard_samples
        if heard is not None and turn == event.turn:
            self._wav.cut(min(start + heard, self._wav.length))
        heard_s = None if heard is None else round(heard / self._engine["output_rate"], 4)
        record = {"t_ms": round(event.time_ms, 3), "frame": event.frame, "turn": event.turn, "heard_s": heard_s}
        self._arrays["interruptions"].add(record)

    def _time(self, record: Record) -> None:
        self._unwritten[TIMING_NAME] += json.dumps(record) + "\n"
        self._arrays["stage_timing"].add(record)

    def _transcribe(self, speaker: str, turn: int, text: str) -> None:
        text = one_line(text)
        if text.strip() and self._line != (speaker, turn):
            self._end_line()
            self._unwritten[TRANSCRIPT_NAME] += f"{speaker}: {text.lstrip()}"
            self._line = (speaker, turn)
        elif self._line == (speaker, turn):
            self._unwritten[TRANSCRIPT_NAME] += text

    def _end_line(self) -> None:
        if self._line is not None:
            self._unwritten[TRANSCRIPT_NAME] += "\n"

    def _meta(self) -> Record:
        stages = self._engine["stages"]
        return {
            "stream_interval_ms": self._interval_ms,
            "n_threads": stages["llm"]["threads"],
            "sample_rate_hint": self._engine["output_rate"],
            "llm_path": self._engine["facts"]["model"],
            "vision_backend": stages["vpm"]["device"] if "vpm" in stages else "none",
            "use_tts": self._settings.speech,
            "media_type": 2 if "vpm" in stages else 1,
        }

    def _run(self, outcome: Mapping[str, object]) -> Record:
        return {
            "version": REPORT_VERSION,
            **self._engine,
            **outcome,
            "frames_pushed": self.ledger.frames_pushed,
            "frames_done": self.ledger.frames_done,
            "frames_dropped": self.ledger.frames_dropped,
            "pictures_dropped": self.ledger.pictures_dropped,
            "speech_sha256": self._wav.sha256(),
            "peak_memory_mb": peak_memory_mb(),
            "settings": self._settings.model_dump(mode="json"),
            "host": describe_host(),
            "unused_card": self._unused_card,
            "versions": versions(),
        }
