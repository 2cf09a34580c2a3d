"""The loop that every stage runs: take an input, time the work, hand the results on."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, replace

from omni_pipeline.errors import ContextError, StageError
from omni_pipeline.runtime.batch import Call
from omni_pipeline.runtime.run import Mark, Ready, Run, Work
from omni_pipeline.runtime.stage import Drain, Interrupted, Lap, Node, Stage

# Where the loop lets other conversations use the worker: until a call is answered, or until something is ready.
Pauses = Generator[Call | Ready, None, None]


@dataclass(eq=False)
class Task:
    """One conversation's work at one node. It is a coroutine, so that a worker never waits for a conversation."""

    run: Run
    node: Node
    new_stage: Callable[[], Stage]
    resume: Callable[[Task], None]  # puts it back in its worker's line
    frame: int = 0
    passed_over_ms: float = 0.0  # the worker adds what it spends on others while this task could go on

    def __post_init__(self) -> None:
        self._pauses = self._serve()

    def advance(self) -> Call | None:
        """Work up to the next pause. If that is a call, the worker answers it and advances the task again."""
        try:
            pause = next(self._pauses)
        except BaseException as error:
            self.run.stop(error if isinstance(error, ContextError) else StageError(self.node.name, self.frame, error))
            return None
        if isinstance(pause, Call):
            return pause
        if not self.run.park(pause, lambda: self.resume(self)):
            self.resume(self)
        return None

    def close(self) -> None:
        self._pauses.close()
        self.run.stages.pop(self.node.name, None)

    def _serve(self) -> Pauses:
        run, name = self.run, self.node.name
        stage = run.stages[name] = self.new_stage()
        stage_epoch = 0
        while True:
            yield run.queues[name].can_take
            inputs, epoch = run.take(name)
            if not inputs:
                continue
            work = inputs[0]
            self.frame = work.frame
            self.passed_over_ms = 0  # until now, that was the input's wait in the queue
            if self.node.perishable and epoch != stage_epoch:
                stage = run.stages[name] = self.new_stage()
                stage_epoch = epoch
            if work.payload is Mark.END:
                yield from self._drive(stage.finish(), epoch, last_label="flushed")
            elif work.payload is not Mark.BARRIER:
                queued_ms = max(each.queued_ms for each in inputs)
                run.timeline.record(name, "wait", work.frame, queued_ms, count=run.frames_behind(name, work.frame))
                yield from self._drive(stage.process(*(each.payload for each in inputs)), epoch, last_label="end")
            run.done(name, work)

    def _drive(self, results: Iterator[object], epoch: int, last_label: str) -> Pauses:
        """Run a stage's generator, timing its own work apart from the handing on."""
        run, name, timeline = self.run, self.node.name, self.run.timeline
        start = timeline.now()
        for result in results:
            if isinstance(result, Call):
                yield result
                if self.node.perishable and epoch != run.epoch:
                    break
                continue
            lap = result if isinstance(result, Lap) else Lap("result")
            self._record_compute(start, lap.name, lap.count)
            if isinstance(result, Interrupted):
                epoch = run.interrupt(replace(result, frame=self.frame))
            elif isinstance(result, Lap):
                yield lambda: True
            elif isinstance(result, Drain):
                yield from self._blocked_until(lambda: run.idle_after(name))
            else:
                yield from self._blocked_until(run.hand_on(name, Work(result, self.frame, epoch, timeline.now())))
            if self.node.perishable and epoch != run.epoch:
                return
            start = timeline.now() - self.passed_over_ms
        self._record_compute(start, last_label)

    def _record_compute(self, start_ms: float, label: str, count: int = 0) -> None:
        """The waits for batches lie between the steps. They are summed into one span, which is put first."""
        timeline, name = self.run.timeline, self.node.name
        if self.passed_over_ms:
            own_start_ms = min(start_ms + self.passed_over_ms, timeline.now())
            timeline.record(name, "batch", self.frame, start_ms, end_ms=own_start_ms)
            start_ms = own_start_ms
            self.passed_over_ms = 0
        timeline.record(name, "compute", self.frame, start_ms, label, count=count)

    def _blocked_until(self, ready: Ready) -> Pauses:
        start, blocked = self.run.timeline.now(), not ready()
        yield ready
        if blocked:
            timeline = self.run.timeline
            timeline.record(self.node.name, "blocked", self.frame, start, end_ms=timeline.now() - self.passed_over_ms)
