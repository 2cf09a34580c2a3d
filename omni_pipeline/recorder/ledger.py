"""Turns a conversation's spans and events into the records of upstream's two report formats."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass

import numpy as np

from omni_pipeline.events import Decision, Dropped, Speech
from omni_pipeline.perf.report import Record
from omni_pipeline.runtime.timeline import Span

_TEXT_BYTES = 80
_WAITING = ("wait", "batch")
_CHUNK_FIELDS = {"vpm": "vpm_ms", "apm": "apm_ms", "prefill": "llm_prefill_ms", "llm": "cost_llm_ms"}


@dataclass
class _Queued:
    """How a frame's first codes fared on their way to the vocoder."""

    wait_ms: float = 0.0
    backlog: bool = False  # another frame's work waited behind them
    past_flow: bool = False


class Ledger:
    """The accounts of a conversation's unfinished work. Give it the spans that ended before an event, then that."""

    def __init__(self) -> None:
        self._pushed: dict[int, float] = {}
        self._costs: dict[int, dict[str, float]] = {}
        self._token2wav: dict[str, deque[Span]] = {"flow": deque(), "vocoder": deque()}
        self._last_done_ms = self._tts_ms = self._tts_total_ms = self._token2wav_total_ms = 0.0
        self._tts_calls = self.samples_made = 0
        self._codes: int | None = None  # drawn by the TTS's running call, if it counts them
        self._queued: dict[int, _Queued] = {}  # by frame, until the vocoder has made its first sound
        self._last_dequeued = 0
        self.compute_ms = 0.0
        self._wav = (0, -1)  # the last chunk's frame, and its number within that frame
        self.frames_pushed = self.frames_done = self.frames_dropped = self.pictures_dropped = 0

    def span(self, span: Span) -> Record | None:
        """A `chunk`, `tts` or `t2w_dequeue` record of stage_timing.jsonl, if this span completes one."""
        if span.kind == "compute":
            self.compute_ms += span.ms
        if span.stage == "input":
            self._pushed[span.frame] = span.start_ms
            self.frames_pushed += 1
        elif span.stage in self._token2wav:
            self._token2wav[span.stage].append(span)
            return self._dequeue(span)
        elif span.kind == "compute" and span.stage == "tts":
            return self._tts(span)
        elif span.kind == "compute" and span.stage in _CHUNK_FIELDS:
            costs = self._costs.setdefault(span.frame, dict.fromkeys(_CHUNK_FIELDS.values(), 0.0))
            costs[_CHUNK_FIELDS["prefill" if span.label == "prefill" else span.stage]] += span.ms
            if span.stage == "llm" and span.label == "end":
                self._costs = {frame: each for frame, each in self._costs.items() if frame > span.frame}
                return {"event": "chunk", "cnt": span.frame} | {name: round(ms, 3) for name, ms in costs.items()}
        return None

    def decision(self, event: Decision) -> Record:
        """A frame of perf_report.json."""
        pushed = self._pushed.pop(event.frame)
        text = event.text.encode()
        frame = {
            "user_seq": event.frame,
            "frame_id": event.frame,
            "t_push_ms": round(pushed, 3),
            "t_done_ms": round(event.time_ms, 3),
            "ok": True,
            "is_speak": event.state != "listen",
            "is_idle": event.state == "idle",
            "speak_turn_id": event.turn,
            "ms_decode": round(event.time_ms - max(pushed, self._last_done_ms), 3),
            "ms_total": round(event.time_ms - pushed, 3),
            "n_past_after": event.positions,
            "text_len": len(text),
            "text": text[:_TEXT_BYTES].decode(errors="ignore"),
        }
        self._last_done_ms = event.time_ms
        self.frames_done += 1
        return frame

    def drop(self, event: Dropped) -> Record:
        """An entry of `drops` in perf_report.json."""
        self.pictures_dropped += event.pictures
        if event.samples:
            self.frames_dropped += 1
            del self._pushed[event.frame]
        lost = {"pictures": event.pictures, "samples": event.samples}
        return {"t_ms": round(event.time_ms, 3), "frame": event.frame, **lost}

    def speech(self, event: Speech, first_sample: int) -> tuple[Record, Record]:
        """An audio chunk of perf_report.json, and its `t2w` record."""
        flow_ms, flow_wait_ms = self._claim("flow", event.frame)
        vocoder_ms, vocoder_wait_ms = self._claim("vocoder", event.frame)
        count = len(event.samples)
        self._token2wav_total_ms += flow_ms + vocoder_ms
        self._wav = (event.frame, self._wav[1] + 1 if self._wav[0] == event.frame else 0)
        shared = {
            "src_cnt": event.frame,
            "n_samples": count,
            "sample_rate": event.rate,
            "is_final": event.final,
            "token2wav_ms": round(flow_ms + vocoder_ms, 3),
            "flow_ms": round(flow_ms, 3),
            "vocoder_ms": round(vocoder_ms, 3),
            "first_sample": first_sample,
        }
        self.samples_made += count
        chunk = {
            "t_complete_ms": round(event.time_ms, 3),
            "duration_s": round(count / event.rate, 4),
            "audio_turn_id": event.turn,
            "rms": round(float(np.sqrt(np.square(event.samples).sum() / max(count, 1))), 5),
        }
        timing = {
            "event": "t2w",
            "wav": f"wav_{1000 * event.frame + self._wav[1]}.wav",
            "duration_ms": round(1000 * count / event.rate, 3),
            "t2w_queue_wait_ms": round(flow_wait_ms + vocoder_wait_ms, 3),
            "speak_t2w_acc_ms": round(self._token2wav_total_ms, 3),
        }
        return chunk | shared, timing | shared

    def _tts(self, span: Span) -> Record | None:
        self._tts_ms += span.ms
        if span.label == "codes":
            self._codes = span.count
        if span.label != "result":
            return None
        ms, self._tts_ms = self._tts_ms, 0.0
        self._tts_total_ms += ms
        self._tts_calls += 1
        record = {
            "event": "tts",
            "chunk_idx": self._tts_calls - 1,
            "src_cnt": span.frame,
            "tts_ms": round(ms, 3),
            "speak_tts_acc_ms": round(self._tts_total_ms, 3),
            "generation_ok": True,  # a call that fails gives no result, and ends the conversation
        }
        if self._codes is not None:
            record["generated_audio_tokens"] = self._codes
            self._codes = None
        return record

    def _dequeue(self, span: Span) -> Record | None:
        """llama.cpp-omni has one queue for Token2Wav. We have the flow's and the vocoder's, and both count."""
        if span.frame <= self._last_dequeued:
            return None
        queued = self._queued.setdefault(span.frame, _Queued())
        if span.stage == "flow" and queued.past_flow:
            return None
        if span.kind in _WAITING:
            queued.wait_ms += span.ms
            queued.backlog |= span.count > 0
        if span.label != "result":
            return None
        if span.stage == "flow":
            queued.past_flow = True
            return None
        self._last_dequeued = span.frame
        self._queued = {frame: each for frame, each in self._queued.items() if frame > span.frame}
        return {
            "event": "t2w_dequeue",
            "src_cnt": span.frame,
            "distinct_src_cnt": 1,  # a stage takes one item at a time, and an item is one frame's
            "cross_src_backlog": queued.backlog,
            "oldest_wait_ms": round(queued.wait_ms, 3),
        }

    def _claim(self, stage: str, frame: int) -> tuple[float, float]:
        """Compute and waiting up to the stage's next result for this frame. Discarded work is charged too."""
        spans = self._token2wav[stage]
        compute_ms = wait_ms = 0.0
        while spans and spans[0].frame <= frame:
            span = spans.popleft()
            if span.kind == "compute":
                compute_ms += span.ms
            elif span.kind in _WAITING and span.frame == frame:
                wait_ms += span.ms
            if span.frame == frame and span.label == "result":
                break
        return compute_ms, wait_ms
