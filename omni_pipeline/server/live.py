"""A conversation of either kind as coroutines, with the time that each of its events cost."""

from __future__ import annotations

import time
from collections import Counter, defaultdict, deque
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

from omni_pipeline import Chat, Conversation, Event, Interrupted
from omni_pipeline.errors import StageError
from omni_pipeline.events import INPUT_RATE, Decision, Dropped, Finished, Frame, Message, Speech, Text
from omni_pipeline.perf.report import Record
from omni_pipeline.recorder.ledger import Ledger
from omni_pipeline.runtime.timeline import Span
from omni_pipeline.server.metrics import EngineMetrics

_SPEECH_STAGES = ("tts", "flow", "vocoder")
_LATE_S = 1


@dataclass(frozen=True)
class Update:
    """An event. Every millisecond of compute is in the `ms` of exactly one update."""

    event: Event
    ms: dict[str, float] = field(default_factory=dict)  # by stage, with the LLM's "prefill" apart
    records: list[Record] = field(default_factory=list)  # the `tts` and `t2w` lines that it completes
    # Set on the event that completes the answer to one `push` or `ask`: the time since that call.
    answered_ms: float | None = None
    tiles: int = 0  # the pictures and slices that MiniCPM-o encoded for that answer


class _Input(NamedTuple):
    frame: int  # its last
    time: float


class Live:
    """A conversation from `Lease.begin`. One task reads `updates` while others `push`, `ask` or `interrupt`."""

    conversation: Conversation | Chat

    def __init__(
        self,
        frame_samples: int,
        metrics: EngineMetrics,
        failed: Callable[[StageError], None],
        in_thread: Callable[[Callable[[], Any]], Awaitable[Any]],
    ) -> None:
        self._in_thread = in_thread
        self._frame_s = frame_samples / INPUT_RATE
        self._frame_samples = frame_samples
        self._metrics = metrics
        self._failed = failed
        self._spans: deque[Span] = deque()
        self._ledger = Ledger()
        self._unreported: list[Span] = []  # compute that waits for its frame's answer: the encoders run ahead
        self._speaking: list[Span] = []  # compute that waits for the next speech
        self._inputs: deque[_Input] = deque()  # not answered yet
        self._due: dict[int, float] = {}  # when each undecided frame would have come in real time
        self._samples = 0
        self._silenced = 0  # up to this frame, no speech follows a decision to speak
        self._cutting = False
        self.dropped: Counter[str] = Counter()  # frames and pictures
        self.asks = 0
        self.positions = 0
        self.closed = False

    @property
    def frames(self) -> int:
        """Whole frames pushed so far."""
        return self._samples // self._frame_samples

    def queue_fill(self) -> dict[str, int]:
        return {} if self.closed else self.conversation.queue_fill()

    def observe(self, span: Span) -> None:
        """Note a span. This is called on the stages' threads."""
        self._spans.append(span)

    async def push(self, frame: Frame, *, live: bool = False) -> None:
        """As `Conversation.push`."""
        assert isinstance(self.conversation, Conversation)
        before = self.frames
        self._samples += len(frame.sound)
        if self.frames > before:
            self._inputs.append(_Input(self.frames, time.monotonic()))
        for number in range(before + 1, self.frames + 1):
            self._due[number] = max(time.monotonic(), self._due.get(number - 1, 0) + self._frame_s)
        await self._in_thread(partial(self.conversation.push, frame, live=live))

    async def ask(self, messages: Sequence[Message], **limits: Any) -> int:
        """As `Chat.ask`. A refusal leaves the conversation as it was."""
        assert isinstance(self.conversation, Chat)
        return await self._request(partial(self.conversation.ask, messages, **limits))

    async def say(self, text: str) -> int:
        """As `Chat.say`."""
        assert isinstance(self.conversation, Chat)
        return await self._request(partial(self.conversation.say, text))

    async def _request(self, request: Callable[[], int]) -> int:
        self.asks += 1
        self._inputs.append(_Input(self.asks, time.monotonic()))
        try:
            return int(await self._in_thread(request))
        except Exception:
            self.asks -= 1
            self._inputs.pop()
            raise

    def interrupt(self) -> None:
        """End the turn. From now on `updates` gives no speech that was made before."""
        self._cutting = True
        self.conversation.interrupt()

    def close(self) -> None:
        self.closed = True
        self.conversation.close()

    async def updates(self) -> AsyncIterator[Update]:
        """Each event until `close`. Raises the failure that ended the conversation, if one did."""
        events = self.conversation.events()
        try:
            while not self.closed:
                event = await self._in_thread(partial(next, events, None))
                if event is None or self.closed:
                    return
                if not (self._cutting and isinstance(event, Speech)):
                    yield self._update(event)
        except StageError as error:
            self._failed(error)
            raise

    def _update(self, event: Event) -> Update:
        records = self._take_spans()
        if isinstance(event, Speech):
            self._metrics.speech.inc(len(event.samples) / event.rate)
            _, record = self._ledger.speech(event, self._ledger.samples_made)
            ms = _ms_by_stage(self._speaking)
            self._speaking.clear()
            return Update(event, ms, [*records, record])
        if isinstance(event, Dropped):
            return Update(event, records=records, answered_ms=self._drop(event))
        if isinstance(event, Interrupted):
            self._cutting = False
            self._silenced = max(self._silenced, event.frame)
            self._metrics.interruptions.inc()
        elif isinstance(event, Finished):
            self.positions = event.prompt_tokens + event.reply_tokens
        elif isinstance(event, Decision):
            if event.state == "speak" and (self._cutting or event.frame <= self._silenced):
                event = replace(event, state="listen", text="", turn=-1)
            self.positions = event.positions
            self._metrics.frames.labels(event.state).inc()
            self._count_second(event.frame, dropped=False)
        last_word = isinstance(event, Decision) or (isinstance(event, Text) and event.final)
        if not (last_word and self._inputs and event.frame >= self._inputs[0].frame):
            return Update(event, records=records)
        seconds = time.monotonic() - self._inputs.popleft().time
        self._metrics.step.observe(seconds)
        spans = [span for span in self._unreported if span.frame <= event.frame]
        self._unreported = [span for span in self._unreported if span.frame > event.frame]
        tiles = sum(span.label == "tile" for span in spans)
        return Update(event, _ms_by_stage(spans), records, answered_ms=1000 * seconds, tiles=tiles)

    def _drop(self, event: Dropped) -> float | None:
        """Count it. An input whose last frame is lost gets no Decision, so this is its answer."""
        for what, count in (("frames", int(event.samples > 0)), ("pictures", event.pictures)):
            self.dropped[what] += count
            self._metrics.dropped.labels(what).inc(count)
        if event.samples:
            self._count_second(event.frame, dropped=True)
        lost = next((each for each in self._inputs if event.samples and each.frame == event.frame), None)
        if lost is None:
            return None
        self._inputs.remove(lost)
        return 1000 * (time.monotonic() - lost.time)

    def _count_second(self, frame: int, *, dropped: bool) -> None:
        if (due := self._due.pop(frame, None)) is None:
            return
        self._metrics.input.inc(self._frame_s)
        if dropped or time.monotonic() > due + _LATE_S:
            self._metrics.late.inc(self._frame_s)

    def _take_spans(self) -> list[Record]:
        records = []
        while self._spans:
            span = self._spans.popleft()
            self._metrics.span(span)
            if span.stage in _SPEECH_STAGES and (record := self._ledger.span(span)):
                records.append(record)
            if span.kind == "compute":
                waiting = self._speaking if span.stage in _SPEECH_STAGES else self._unreported
                waiting.append(span)
        return records


def _ms_by_stage(spans: list[Span]) -> dict[str, float]:
    ms: defaultdict[str, float] = defaultdict(float)
    for span in spans:
        ms["prefill" if span.label == "prefill" else span.stage] += span.ms
    return dict(ms)
