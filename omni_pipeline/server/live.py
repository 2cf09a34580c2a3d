"""A conversation of either kind as coroutines, with the time that each of its events cost."""

from __future__ import annotations

import asyncio
import time
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from omni_pipeline import Chat, Conversation, Decision, Event, Finished, Frame, Interrupted, Message, Speech, Text
from omni_pipeline.errors import StageError
from omni_pipeline.perf.ledger import Ledger, Record
from omni_pipeline.runtime.timeline import Span
from omni_pipeline.server.metrics import Metrics

_SPEECH_STAGES = ("tts", "flow", "vocoder")
_JOINS = {("vpm", "llm"), ("apm", "llm")}
_WATCH_S = 0.5


def _totals() -> defaultdict[str, float]:
    return defaultdict(float)


class StalledError(StageError):
    """A stage is stuck in code that cannot be stopped, so its thread is lost."""

    def __init__(self, stages: str, seconds: float) -> None:
        super().__init__(stages, 0, TimeoutError(f"no progress in {seconds:g} s; see --stall-timeout"))


@dataclass(frozen=True)
class Update:
    """An event. Every millisecond of compute is in the `ms` of exactly one update."""

    event: Event
    ms: dict[str, float] = field(default_factory=dict)  # by stage, with the LLM's "prefill" apart
    records: list[Record] = field(default_factory=list)  # the `tts` and `t2w` lines that it completes
    # Set on the event that completes the answer to one `push` or `ask`: the time since that call.
    answered_ms: float | None = None


class Live:
    """Made by `Session.begin`. One task reads `updates` while others `push`, `ask` or `interrupt`."""

    conversation: Conversation | Chat

    def __init__(self, frame_samples: int, metrics: Metrics, stall_s: float, failed: Callable[[StageError], None]):
        self._frame_samples, self._metrics, self._stall_s, self._failed = frame_samples, metrics, stall_s, failed
        self._spans: deque[Span] = deque()
        self._ledger = Ledger()
        self._unreported: dict[int, defaultdict[str, float]] = {}  # by frame, since the encoders run ahead
        self._speech_ms = _totals()
        self._inputs: deque[tuple[int, float]] = deque()  # not answered yet: each one's last frame, and its time
        self._samples = self._asks = 0
        self._silenced = 0  # up to this frame, no speech follows a decision to speak
        self._cutting = False
        self._span_counts: dict[str, int] = {}
        self._progress: object = None
        self._stuck_s = 0.0
        self.positions = 0
        self.closed = False

    @property
    def frames(self) -> int:
        """Whole frames pushed so far."""
        return self._samples // self._frame_samples

    @property
    def suspect(self) -> bool:
        """A stage has been silent for long, though not yet for long enough to be given up."""
        return self._stuck_s > self._stall_s / 10

    def observe(self, span: Span) -> None:
        """Called on the stages' threads."""
        self._spans.append(span)
        self._span_counts[span.stage] = self._span_counts.get(span.stage, 0) + 1

    async def push(self, frame: Frame) -> None:
        """Sound of any length. Waits while the first queues are full."""
        assert isinstance(self.conversation, Conversation)
        before = self.frames
        self._samples += len(frame.sound)
        if self.frames > before:
            self._inputs.append((self.frames, time.monotonic()))
        await asyncio.to_thread(self.conversation.push, frame)

    async def ask(self, messages: Sequence[Message], **limits: Any) -> int:
        """As `Chat.ask`. A refusal leaves the conversation as it was."""
        assert isinstance(self.conversation, Chat)
        self._asks += 1
        self._inputs.append((self._asks, time.monotonic()))
        try:
            return await asyncio.to_thread(self.conversation.ask, messages, **limits)
        except Exception:
            self._asks -= 1
            self._inputs.pop()
            raise

    def interrupt(self) -> None:
        """From now on `updates` gives no speech that was made before."""
        self._cutting = True
        self.conversation.interrupt()

    def close(self) -> None:
        self.closed = True
        self.conversation.close()

    async def updates(self) -> AsyncIterator[Update]:
        """Until `close`. Raises the failure that ended the conversation, if one did."""
        events = self.conversation.events()
        try:
            while (event := await self._watched(lambda: next(events, None))) and not self.closed:
                if not (self._cutting and isinstance(event, Speech)):
                    yield self._update(event)
        except StageError as error:
            self._failed(error)
            raise

    async def _watched(self, wait: Callable[[], Event | None]) -> Event | None:
        """The clock runs only while we wait for the stages, so a slow client is never taken for a stall."""
        waiting = asyncio.get_running_loop().run_in_executor(None, wait)
        try:
            while not waiting.done():
                began = time.monotonic()
                await asyncio.wait([waiting], timeout=_WATCH_S)
                self._watch(time.monotonic() - began)
            return waiting.result()
        finally:
            waiting.cancel()

    def _watch(self, waited_s: float) -> None:
        """Of the stages that have work, the last is held up by no other, except the LLM by a slow encoder."""
        busy = [name for name, items in self.conversation.queue_fill().items() if items]
        watched = [name for name in busy if name == busy[-1] or (name, busy[-1]) in _JOINS]
        progress = [(name, self._span_counts.get(name)) for name in watched]
        self._stuck_s = self._stuck_s + waited_s if busy and progress == self._progress else 0.0
        self._progress = progress
        if self._stuck_s > self._stall_s:
            raise StalledError(" or ".join(watched), self._stall_s)

    def _update(self, event: Event) -> Update:
        records = self._take_spans()
        if isinstance(event, Speech):
            self._metrics.speech.inc(len(event.samples) / event.rate)
            ms, self._speech_ms = self._speech_ms, _totals()
            return Update(event, dict(ms), [*records, self._ledger.speech(event, self._ledger.samples_made)[1]])
        if isinstance(event, Interrupted):
            self._cutting, self._silenced = False, max(self._silenced, event.frame)
            self._metrics.interruptions.inc()
        elif isinstance(event, Finished):
            self.positions = event.prompt_tokens + event.reply_tokens
        elif isinstance(event, Decision):
            if event.state == "speak" and (self._cutting or event.frame <= self._silenced):
                event = replace(event, state="listen", text="", turn=-1)
            self.positions = event.positions
            self._metrics.frames.labels(event.state).inc()
        last_word = isinstance(event, Decision) or (isinstance(event, Text) and event.final)
        if not (last_word and self._inputs and event.frame >= self._inputs[0][0]):
            return Update(event, records=records)
        seconds = time.monotonic() - self._inputs.popleft()[1]
        self._metrics.step.observe(seconds)
        ms = _totals()
        for frame in [frame for frame in self._unreported if frame <= event.frame]:
            for name, each in self._unreported.pop(frame).items():
                ms[name] += each
        return Update(event, dict(ms), records, 1000 * seconds)

    def _take_spans(self) -> list[Record]:
        records = []
        while self._spans:
            span = self._spans.popleft()
            self._metrics.span(span)
            if span.stage in _SPEECH_STAGES and (record := self._ledger.span(span)):
                records.append(record)
            if span.kind == "compute":
                totals = self._speech_ms
                if span.stage not in _SPEECH_STAGES:
                    totals = self._unreported.setdefault(span.frame, _totals())
                totals["prefill" if span.label == "prefill" else span.stage] += span.ms
        return records
