"""One conversation's passage through the stages: its queues, its epoch and its end."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from enum import Enum, auto

from omni_pipeline.errors import OmniError
from omni_pipeline.runtime.channel import Channel
from omni_pipeline.runtime.stage import Event, Interrupted, Node, Stage
from omni_pipeline.runtime.timeline import Timeline

Ready = Callable[[], bool]  # asked under the run's lock, after each change

_UNREAD_S = 5  # for a reader to turn up, while input waits behind a full queue of events


class Mark(Enum):
    """Follows the work through every queue, and is never discarded."""

    BARRIER = auto()
    END = auto()


@dataclass(frozen=True)
class Work:
    payload: object
    frame: int
    epoch: int
    queued_ms: float


class Run:
    """The owner's methods come first, and may wait. The rest are for the workers, and never wait."""

    def __init__(self, nodes: Sequence[Node], timeline: Timeline, event_queue: int, patience_ms: float) -> None:
        """`patience_ms` is how long its work may wait for others' while no listener is waiting for more speech."""
        self.timeline = timeline
        self.queues = {node.name: Channel[Work](node.queue, len(node.sources) or 1) for node in nodes}
        self.stages: dict[str, Stage] = {}
        self.inputs = 0
        self.epoch = 0  # counts the interruptions. Speech from an earlier epoch is discarded
        self.over = False
        self.feeder: threading.Thread | None = None  # a thread that may wait for a reader for any length of time
        self._reader: threading.Thread | None = None
        self._nodes = nodes
        self._inlets = [self.queues[node.name] for node in nodes if not node.sources]
        # For each stage but the last: the node that it feeds, and on which lane.
        self._outlets = {source: (node, lane) for node in nodes for lane, source in enumerate(node.sources)}
        self._events = Channel[Event](event_queue)
        self._state = threading.Condition()  # guards everything here
        self._parked: list[tuple[Ready, Callable[[], None]]] = []
        self._last_cut_input = 0
        self._last_pushed = 0
        self._marks_sent = 0
        self._marks_passed = dict.fromkeys(self.queues, 0)
        self._patience_ms = patience_ms
        self._played_out_ms: float | None = None  # when the open turn's speech so far will have been played
        self._ended = False
        self._error: OmniError | None = None

    def count_input(self) -> int:
        """Number the next input, from 1. An input is either wholly before an interruption or wholly after it."""
        with self._state:
            self.inputs += 1
            return self.inputs

    def is_cut(self, frame: int) -> bool:
        """Whether there has been an interruption since that input."""
        with self._state:
            return frame <= self._last_cut_input

    def push(self, payload: object, frame: int, wait: bool = True) -> None:
        """Hand every first stage the same input, then wait until each has room for the next."""
        with self._changing():
            if self._ended or self.over:
                raise self._why_over()
            self._last_pushed = frame
            self._feed(payload)
        if wait:
            self._wait(lambda: all(inlet.has_room() for inlet in self._inlets))

    def tell(self, event: Event) -> None:
        """Add an event that no stage made."""
        with self._changing():
            if not self.over:
                self._events.put(replace(event, time_ms=self.timeline.now()))
        self._wait(self._events.has_room)

    def barrier(self, stage: str) -> None:
        """Wait until that stage has dealt with everything pushed so far."""
        with self._changing():
            if not self._ended:
                self._feed(Mark.BARRIER)
                self._marks_sent += 1
            target = self._marks_sent
        self._wait(lambda: self._marks_passed[stage] >= target)

    def end(self) -> None:
        """There is no more input. Everything drains, and then `events` ends."""
        with self._changing():
            if not self._ended:
                self._feed(Mark.END)
                self._ended = True

    def interrupt(self, notice: Interrupted | None = None) -> int:
        """Discard the speech in the making, never the input, and return the new epoch.

        A stage's `notice` cuts off the inputs before its frame. Without one, all inputs so far are cut off.
        """
        with self._changing():
            if self.over:
                return self.epoch
            self.epoch += 1
            self._played_out_ms = None
            self._last_cut_input = max(self._last_cut_input, notice.frame - 1 if notice else self.inputs)
            for node in self._nodes:
                if node.perishable:
                    self.queues[node.name].discard(lambda work: not isinstance(work.payload, Mark))
            # An unread notice that says nothing of its own is superseded, so repeated calls cannot grow the queue.
            self._events.discard(lambda event: event.perishable or (isinstance(event, Interrupted) and event.turn < 0))
            self._events.put(replace(notice or Interrupted(frame=self.inputs), time_ms=self.timeline.now()))
            return self.epoch

    def stop(self, error: OmniError | None = None) -> None:
        """End the conversation now. Each stage stops after its running step; nothing waits for that."""
        with self._changing():
            if not self.over:
                self._error = error
                self.over = True

    def events(self) -> Iterator[Event]:
        """Yield every event, those from before a failure included, and then raise that failure."""
        while True:
            with self._changing():
                self._reader = threading.current_thread()
                self._state.wait_for(lambda: self.over or self._events.can_take())
                if not self._events.can_take():
                    break
                (event,) = self._events.take()
                self._events.done()
            yield event
        if self._error:
            raise self._error

    def sleep_until(self, time_ms: float, sooner: Ready = lambda: False) -> None:
        """Wait for a moment on the timeline, or for the end."""
        with self._state:
            self._state.wait_for(lambda: self.over or sooner(), (time_ms - self.timeline.now()) / 1000)

    def reply_open(self, stage: str) -> bool:
        """Whether more input would finish a reply, once that stage has dealt with everything so far."""
        self.barrier(stage)
        deciding = self.stages.get(stage)  # gone if the conversation has just ended
        return deciding is not None and deciding.reply_open()

    def fill(self) -> dict[str, int]:
        with self._state:
            return {name: len(queue) for name, queue in self.queues.items()}

    def backlog(self, first_stages: bool = False) -> set[int]:
        """The frames on which some stage still has work to do."""
        with self._state:
            queues = self._inlets if first_stages else self.queues.values()
            return {work.frame for queue in queues for work in queue.items()}

    def park(self, ready: Ready, resume: Callable[[], None]) -> bool:
        """Have `resume` called once `ready` holds or the conversation is over. False if it is so already."""
        with self._state:
            if self.over or ready():
                return False
            self._parked.append((ready, resume))
            return True

    def take(self, stage: str) -> tuple[list[Work], int]:
        """The stage's next inputs, and the epoch in which it begins on them. An interruption may have left none."""
        with self._state:
            queue = self.queues[stage]
            return queue.take() if queue.can_take() else [], self.epoch

    def frames_behind(self, stage: str, frame: int) -> int:
        """How many other frames have work in the stage's queue."""
        with self._state:
            items = self.queues[stage].items()
        return len({work.frame for work in items if not isinstance(work.payload, Mark)} - {frame})

    def done(self, stage: str, work: Work) -> None:
        """The stage has finished with its input. A mark goes on to the next stage."""
        with self._changing():
            self.queues[stage].done()
            if not isinstance(work.payload, Mark):
                return
            self._marks_passed[stage] += 1
            if stage in self._outlets:
                target, lane = self._outlets[stage]
                self.queues[target.name].put(work, lane)
            elif work.payload is Mark.END:
                self.stop()

    def hand_on(self, stage: str, result: Work) -> Ready:
        """Queue a stage's result, and return the test of whether the stage may make another."""
        with self._changing():
            overtaken = result.epoch != self.epoch
            event = result.payload
            if isinstance(event, Event):
                if not (self.over or (event.perishable and overtaken)):
                    self._events.put(replace(event, frame=result.frame, time_ms=result.queued_ms, overtaken=overtaken))
                    self._count_playback(event, result.queued_ms)
                return lambda: self._events.has_room() or (event.perishable and result.epoch != self.epoch)
            target, lane = self._outlets[stage]
            queue = self.queues[target.name]
            if not (target.perishable and overtaken):
                queue.put(result, lane)
            return lambda: queue.has_room(lane) or (target.perishable and result.epoch != self.epoch)

    def slack_ms(self, waited_ms: float) -> float:
        """How much longer work that has waited this long can wait. Workers serve the conversation with least first."""
        played_out_ms = self._played_out_ms
        if played_out_ms is None:
            return self._patience_ms - waited_ms
        return played_out_ms - self.timeline.now()

    def idle_after(self, stage: str) -> bool:
        while stage in self._outlets:
            stage = self._outlets[stage][0].name
            if self.queues[stage]:
                return False
        return True

    @contextmanager
    def _changing(self) -> Iterator[None]:
        """Hold the lock, and afterwards wake whoever waited for the change."""
        with self._state:
            yield
            self._state.notify_all()
            parked, self._parked = self._parked, []
            for ready, resume in parked:
                if not self.park(ready, resume):
                    resume()

    def _count_playback(self, event: Event, now_ms: float) -> None:
        if playback := event._playback():
            duration_ms, goes_on = playback
            self._played_out_ms = max(self._played_out_ms or 0, now_ms) + duration_ms if goes_on else None

    def _wait(self, ready: Ready) -> None:
        with self._state:
            while not self._state.wait_for(lambda: self.over or ready(), _UNREAD_S):
                if not self._events.has_room() and self._reader_is_missing():
                    raise OmniError("no more input fits until events are read: read them meanwhile, or use `play`")
            if self.over:
                raise self._why_over()

    def _reader_is_missing(self) -> bool:
        """A pool's thread that has read before may only be lent to another job. The main thread is nobody else's."""
        caller = threading.current_thread()
        if caller is self.feeder:
            return False
        return self._reader is None or self._reader is caller is threading.main_thread()

    def _feed(self, payload: object) -> None:
        work = Work(payload, self._last_pushed, self.epoch, self.timeline.now())
        for inlet in self._inlets:
            inlet.put(work)

    def _why_over(self) -> OmniError:
        return self._error or OmniError("the conversation has ended")
