"""One conversation's passage through the stages: its queues, its epoch and the loop that every stage runs."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import Enum, auto

from omni_pipeline.errors import OmniError, StageError
from omni_pipeline.runtime.channel import Channel, Closed
from omni_pipeline.runtime.stage import Drain, Event, Interrupted, Lap, Node
from omni_pipeline.runtime.timeline import Timeline
from omni_pipeline.runtime.watchdog import Pulse


class _Mark(Enum):
    """Follows the work through every queue, and is never discarded."""

    BARRIER = auto()
    END = auto()


@dataclass(frozen=True)
class _Work:
    payload: object
    frame: int
    epoch: int
    queued_ms: float


class Run:
    """`push`, `interrupt` and `stop` may be called from any thread; one thread reads `events`."""

    def __init__(self, nodes: Sequence[Node], timeline: Timeline, event_queue: int) -> None:
        self.timeline = timeline
        self._nodes = nodes
        self._queues = {node.name: Channel[_Work](node.queue, len(node.sources) or 1) for node in nodes}
        self._inlets = [self._queues[node.name] for node in nodes if not node.sources]
        self._outlets = {
            source: (node, lane) for node in nodes for lane, source in enumerate(node.sources)
        }  # a stage's name -> the stage that it feeds, and on which lane
        self._events = Channel[Event](event_queue)
        self._state = threading.Condition()  # guards what follows, and makes an epoch check and a put one step
        self._epoch = 0
        self._frame = 0
        self._marks_sent = 0
        self._marks_passed = dict.fromkeys(self._queues, 0)
        self._ended = False
        self._error: OmniError | None = None
        self.over = False

    def push(self, payload: object, frame: int, wait: bool = True) -> None:
        """Hand every first stage the same input, then wait until each has room for the next."""
        try:
            self._feed(payload, frame)
            for inlet in self._inlets if wait else ():
                inlet.wait_for_room()
        except Closed:
            raise self._why_over() from None

    def tell(self, event: Event) -> None:
        """Add an event that no stage made."""
        try:
            self._events.put(replace(event, time_ms=self.timeline.now()))
            self._events.wait_for_room()
        except Closed:
            raise self._why_over() from None

    def barrier(self, stage: str) -> None:
        """Wait until that stage has dealt with everything pushed so far."""
        with self._state:
            with suppress(Closed):
                self._feed(_Mark.BARRIER, self._frame)
                self._marks_sent += 1
            target = self._marks_sent
            self._state.wait_for(lambda: self.over or self._marks_passed[stage] >= target)
            if self.over:
                raise self._why_over()

    def end(self) -> None:
        """There is no more input. Everything drains, and then `events` ends."""
        with self._state, suppress(Closed):
            self._feed(_Mark.END, self._frame)
            self._ended = True

    def interrupt(self, notice: Interrupted | None = None) -> int:
        """Discard the speech in the making, never the input, and return the new epoch."""
        with self._state, suppress(Closed):
            self._epoch += 1
            for node in self._nodes:
                if node.perishable:
                    self._queues[node.name].discard(lambda work: not isinstance(work.payload, _Mark))
            # An unread notice that says nothing of its own is superseded, so repeated calls cannot grow the queue.
            self._events.discard(lambda event: event.perishable or (isinstance(event, Interrupted) and event.turn < 0))
            self._events.put(replace(notice or Interrupted(frame=self._frame), time_ms=self.timeline.now()))
        return self._epoch

    def stop(self, error: OmniError | None = None) -> None:
        """End the conversation now. Each stage stops after its running step; nothing waits for that."""
        with self._state:
            if self.over:
                return
            self._error, self.over = error, True
            for queue in self._queues.values():
                queue.close()
            self._events.close()
            self._state.notify_all()

    def events(self) -> Iterator[Event]:
        """Yield every event, those from before a failure included, and then raise that failure."""
        with suppress(Closed):
            while True:
                (event,) = self._events.get()
                self._events.done()
                yield event
        yield from self._events.leftovers()
        if self._error:
            raise self._error

    def sleep_until(self, time_ms: float, sooner: Callable[[], bool] = lambda: False) -> None:
        """Wait for a moment on the timeline, or for the end. `sooner` is asked whenever a stage finishes an item."""
        with self._state:
            self._state.wait_for(lambda: self.over or sooner(), (time_ms - self.timeline.now()) / 1000)

    def fill(self) -> dict[str, int]:
        return {name: len(queue) for name, queue in self._queues.items()}

    def backlog(self, first_stages: bool = False) -> set[int]:
        """The frames on which some stage still has work to do."""
        queues = self._inlets if first_stages else self._queues.values()
        return {work.frame for queue in queues for work in queue.items()}

    def serve(self, node: Node, pulse: Pulse) -> None:
        """The stage's loop, for its own thread. It returns when the conversation is over."""
        queue, seen_epoch, frame = self._queues[node.name], 0, 0
        try:
            while True:
                pulse.rest()
                inputs = queue.get()
                work = inputs[0]
                frame, epoch = work.frame, self._epoch
                pulse.begin(frame)
                if epoch != seen_epoch:
                    node.stage.interrupt()
                    seen_epoch = epoch
                if work.payload is _Mark.END:
                    self._drive(node, pulse, node.stage.finish(), frame, epoch, "flushed")
                if isinstance(work.payload, _Mark):
                    queue.done()
                    self._pass_mark(node, work)
                    continue
                if not node.perishable or work.epoch == epoch:
                    self.timeline.record(node.name, "wait", frame, max(each.queued_ms for each in inputs))
                    self._drive(node, pulse, node.stage.process(*(each.payload for each in inputs)), frame, epoch)
                queue.done()
                with self._state:
                    self._state.notify_all()
        except Closed:
            pass
        except BaseException as error:
            self.stop(StageError(node.name, frame, error))

    def _drive(
        self, node: Node, pulse: Pulse, results: Iterator[object], frame: int, epoch: int, last: str = "end"
    ) -> None:
        """Run a stage's generator, timing its own code apart from the handing on."""
        start = self.timeline.now()
        for result in results:
            pulse.rest()
            self.timeline.record(
                node.name, "compute", frame, start, result.name if isinstance(result, Lap) else "result"
            )
            if self.over:
                raise Closed
            if isinstance(result, Interrupted):
                epoch = self.interrupt(replace(result, frame=frame))
            elif isinstance(result, Drain):
                self._drain(node, frame)
            elif not isinstance(result, Lap):
                self._hand_on(node, result, frame, epoch)
            if node.perishable and epoch != self._epoch:
                return
            pulse.begin(frame)
            start = self.timeline.now()
        self.timeline.record(node.name, "compute", frame, start, last)

    def _hand_on(self, node: Node, result: object, frame: int, epoch: int) -> None:
        now = self.timeline.now()
        with self._state:
            if isinstance(result, Event):
                perishable, lane, wait = result.perishable, 0, self._events.wait_for_room
                if not perishable or epoch == self._epoch:
                    self._events.put(replace(result, frame=frame, time_ms=now, overtaken=epoch != self._epoch))
            else:
                target, lane = self._outlets[node.name]
                perishable, wait = target.perishable, self._queues[target.name].wait_for_room
                if not perishable or epoch == self._epoch:
                    self._queues[target.name].put(_Work(result, frame, epoch, now), lane)
        if wait(lane, lambda: perishable and epoch != self._epoch):
            self.timeline.record(node.name, "blocked", frame, now)

    def _drain(self, node: Node, frame: int) -> None:
        start, last = self.timeline.now(), node
        while last.name in self._outlets:
            last, _ = self._outlets[last.name]
            self._queues[last.name].wait_until_idle()
        self.timeline.record(node.name, "blocked", frame, start)

    def _pass_mark(self, node: Node, work: _Work) -> None:
        with self._state:
            self._marks_passed[node.name] += 1
            self._state.notify_all()
            if node.name in self._outlets:
                target, lane = self._outlets[node.name]
                self._queues[target.name].put(work, lane)
            elif work.payload is _Mark.END:
                self.stop()

    def _feed(self, payload: object, frame: int) -> None:
        with self._state:
            if self._ended:
                raise Closed
            self._frame = frame
            work = _Work(payload, frame, self._epoch, self.timeline.now())
            for inlet in self._inlets:
                inlet.put(work)

    def _why_over(self) -> OmniError:
        return self._error or OmniError("the conversation has ended")
