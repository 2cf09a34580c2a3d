"""Holds some number of conversations in real time, and counts the seconds that were answered late."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field

from omni_pipeline import Conversation, Decision, Engine, Event, Frame, Interrupted, Options, Speech
from omni_pipeline.events import INPUT_RATE

LATE_MS = 1000
MOST_LATE_SHARE = 0.01


@dataclass
class Listener:
    """One caller's view. A decision is due with its frame, and speech when the turn's earlier speech has played."""

    frame_ms: float
    delays_ms: dict[int, float] = field(default_factory=dict)  # the worst of what was due in each second
    speech_s: float = 0.0
    gaps: int = 0
    _due_ms: float | None = None  # within a turn: when its next piece is due,
    _played_out_ms: float = 0.0  # and when a player that began at its first piece runs out

    def hear(self, event: Event) -> None:
        due_ms = (event.frame - 1) * self.frame_ms
        if isinstance(event, Interrupted):
            self._due_ms = None
        elif isinstance(event, Decision):
            self._count(due_ms, event.time_ms)
        elif isinstance(event, Speech):
            duration_ms = 1000 * len(event.samples) / event.rate
            if self._due_ms is None:
                self._played_out_ms = event.time_ms
            else:
                self.gaps += event.time_ms > self._played_out_ms
                due_ms = max(due_ms, self._due_ms)
            self._count(due_ms, event.time_ms)
            self._due_ms = None if event.final else due_ms + duration_ms
            self._played_out_ms = max(self._played_out_ms, event.time_ms) + duration_ms
            self.speech_s += duration_ms / 1000

    def late_seconds(self) -> int:
        return sum(delay > LATE_MS for delay in list(self.delays_ms.values()))

    def _count(self, due_ms: float, came_ms: float) -> None:
        second = int(due_ms // 1000)
        self.delays_ms[second] = max(self.delays_ms.get(second, 0), came_ms - due_ms)


@dataclass(frozen=True)
class Outcome:
    conversations: int
    seconds: int  # answered, over all conversations. A trial stops as soon as it cannot pass
    late_seconds: int
    p99_delay_ms: float
    gaps: int
    speech_s: float
    passed: bool


def hold_conversations(
    engine: Engine, inputs: Sequence[Iterable[Frame]], seconds: int, progress: Callable[[str], None], stop_early: bool
) -> Outcome:
    """Each input lasts `seconds`. Their frames are spread evenly within the second, as strangers' are on average."""
    count = len(inputs)
    allowed = int(MOST_LATE_SHARE * count * seconds)
    listeners = [Listener(1000 * engine.describe()["frame_samples"] / INPUT_RATE) for _ in inputs]
    stop = threading.Event()

    def call(number: int, conversation: Conversation) -> None:
        try:
            conversation.play(_after(number / count, inputs[number]), finish_reply=False)
            for event in conversation.events():
                listeners[number].hear(event)
                if stop_early and sum(listener.late_seconds() for listener in listeners) > allowed:
                    stop.set()
        except BaseException:
            stop.set()
            raise

    with ThreadPoolExecutor(count) as pool, ExitStack() as calls:
        options = [Options(settings={"seed": (engine.settings.seed + number) % 2**64}) for number in range(count)]
        conversations = [calls.enter_context(engine.start(options=each)) for each in options]
        futures = [pool.submit(call, number, conversation) for number, conversation in enumerate(conversations)]
        while not (stop.wait(0.5) or all(future.done() for future in futures)):
            progress(f"{count} at once: second {min(len(each.delays_ms) for each in listeners)} of {seconds}")
    for future in futures:
        future.result()

    delays = sorted(delay for listener in listeners for delay in listener.delays_ms.values())
    late = sum(listener.late_seconds() for listener in listeners)
    return Outcome(
        conversations=count,
        seconds=len(delays),
        late_seconds=late,
        p99_delay_ms=round(delays[len(delays) - 1 - int(MOST_LATE_SHARE * len(delays))], 1),
        gaps=sum(listener.gaps for listener in listeners),
        speech_s=round(sum(listener.speech_s for listener in listeners), 2),
        passed=late <= allowed,
    )


def _after(seconds: float, frames: Iterable[Frame]) -> Iterator[Frame]:
    time.sleep(seconds)
    yield from frames
