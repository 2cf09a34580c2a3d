"""The runtime on stand-in stages. Order is forced with events and barriers, never with clocks."""

import os
import threading
from contextlib import contextmanager
from dataclasses import dataclass

import pytest
from hypothesis import given
from hypothesis import strategies as st

from omni_pipeline.errors import OmniError, StageError
from omni_pipeline.runtime.batch import batched
from omni_pipeline.runtime.pipeline import Pipeline
from omni_pipeline.runtime.placement import Placement
from omni_pipeline.runtime.stage import Event, Interrupted, Lap, Module, Node, Stage
from omni_pipeline.runtime.timeline import Timeline


@dataclass(frozen=True, kw_only=True)
class Out(Event):
    perishable = True
    value: object


@dataclass(frozen=True, kw_only=True)
class Seen(Event):
    value: object


class Step(Module, Stage):
    """Its own loader, module and stage."""

    def __init__(self, function):
        self.function = function
        self.stages_made = 0

    def __call__(self, placement):
        return self

    def new_stage(self, opening, seat):
        self.stages_made += 1
        return self

    def process(self, *inputs):
        yield from self.function(*inputs)


def forward(item):
    yield item


def emit(item):
    yield Out(value=item)


def chain(*functions, depth=4):
    return [
        Node(f"s{n}", Step(function), (f"s{n - 1}",) if n else (), depth, perishable=n > 0)
        for n, function in enumerate(functions)
    ]


@contextmanager
def running(nodes, timeline=None):
    pipeline = Pipeline(nodes)
    pipeline.open()
    try:
        yield pipeline.start(None, timeline or Timeline())
    finally:
        pipeline.close()


def feed(run, items):
    def work():
        try:
            for frame, item in enumerate(items, 1):
                run.push(item, frame)
            run.end()
        except OmniError:
            pass

    threading.Thread(target=work, name="omni-feed").start()


@given(st.lists(st.integers(0, 3), max_size=12), st.integers(1, 4))
def test_every_result_arrives_in_order_with_its_frame(counts, depth):
    with running(chain(range, forward, emit, depth=depth)) as run:
        feed(run, counts)
        got = [(event.frame, event.value) for event in run.events()]
    assert got == [(frame, n) for frame, count in enumerate(counts, 1) for n in range(count)]


def test_depth_one_is_lockstep():
    log = []

    def produce(item):
        log.append(("made", item))
        yield item

    def consume(item):
        threading.Event().wait(0.002)  # invites the producer to run ahead
        log.append(("used", item))
        yield from ()

    nodes = [Node("a", Step(produce), queue=16), Node("b", Step(consume), ("a",), queue=1)]
    with running(nodes) as run:
        feed(run, range(10))
        list(run.events())
    assert log == [(step, item) for item in range(10) for step in ("made", "used")]


def test_a_producer_runs_ahead_by_the_depth_and_no_further():
    made, gate, leads = [], threading.Event(), []

    def produce(item):
        made.append(item)
        if len(made) == 3:
            gate.set()
        yield item

    def consume(item):
        assert gate.wait(30)
        threading.Event().wait(0.002)
        leads.append(len(made) - item)
        yield from ()

    with running(chain(produce, consume, depth=3)) as run:
        feed(run, range(12))
        list(run.events())
    assert max(leads) == 3


def test_two_sources_work_side_by_side_and_are_joined():
    together = threading.Barrier(2, timeout=30)

    def side(sign):
        def work(item):
            together.wait()
            yield sign * item

        return Step(work)

    join = Step(lambda left, right: emit((left, right)))
    nodes = [Node("l", side(1), queue=1), Node("r", side(-1), queue=1), Node("j", join, ("l", "r"), queue=1)]
    with running(nodes) as run:
        feed(run, [1, 2, 3])
        assert [event.value for event in run.events()] == [(1, -1), (2, -2), (3, -3)]


@pytest.mark.parametrize("broken", range(3))
@pytest.mark.parametrize("fault", [ValueError("boom"), SystemExit("boom")])
def test_an_error_ends_the_conversation_and_the_next_one_works(broken, fault):
    def maybe_fail(function):
        def work(item):
            if item == 5:
                raise fault
            yield from function(item)

        return work

    functions = [maybe_fail(each) if n == broken else each for n, each in enumerate((forward, forward, emit))]
    pipeline = Pipeline(chain(*functions, depth=1))
    pipeline.open()
    run = pipeline.start(None, Timeline())
    feed(run, range(1, 100))
    with pytest.raises(StageError, match=f"the s{broken} stage failed at frame 5: .*boom"):
        list(run.events())
    with pytest.raises(StageError):
        run.push(1, 6)
    run = pipeline.start(None, Timeline())
    feed(run, [1, 2])
    assert [event.value for event in run.events()] == [1, 2]
    pipeline.close()


def test_an_interruption_discards_speech_keeps_input_and_wakes_the_producer():
    entered, gate = threading.Event(), threading.Event()

    def listen(item):
        yield Seen(value=item)
        yield item

    def speak(item):
        entered.set()
        assert gate.wait(30)
        yield Out(value=item)

    nodes = [Node("a", Step(listen)), Node("b", Step(speak), ("a",), queue=1, perishable=True)]
    with running(nodes) as run:
        run.push("old", 1)
        assert entered.wait(30)
        run.push("new", 2)
        run.interrupt()
        events = run.events()
        # "new" is heard while the speaking stage is still stuck on "old".
        early = [next(events) for _ in range(3)]
        gate.set()
        run.end()
        late = list(events)
    assert [getattr(event, "value", "cut") for event in early] == ["old", "cut", "new"]
    assert [(type(event), event.value) for event in late] == [(Out, "new")]
    assert [node.load.stages_made for node in nodes] == [1, 2]


@given(st.lists(st.booleans(), max_size=15), st.integers(1, 3))
def test_no_old_speech_follows_an_interruption(cuts, depth):
    def listen(cut):
        yield Seen(value=cut)
        if cut:
            yield Interrupted()
        yield from "ab"

    with running(chain(listen, forward, emit, depth=depth)) as run:
        feed(run, cuts)
        events = list(run.events())
    assert [event.value for event in events if isinstance(event, Seen)] == cuts
    newest_cut = 1
    for event in events:
        newest_cut = event.frame if isinstance(event, Interrupted) else newest_cut
        assert not isinstance(event, Out) or event.frame >= newest_cut
    assert newest_cut == max((frame for frame, cut in enumerate(cuts, 1) if cut), default=1)
    heard = [(event.frame, event.value) for event in events if isinstance(event, Out) and event.frame >= newest_cut]
    assert heard == [(frame, part) for frame in range(newest_cut, len(cuts) + 1) for part in "ab"]


def test_the_timeline_tells_compute_from_waiting():
    clock, spans = [0.0], []

    def spend(*laps):
        def work(item):
            for result, seconds in laps:
                clock[0] += seconds
                yield result

        return work

    timeline = Timeline(lambda: clock[0])
    timeline.start(spans.append)
    with running(chain(spend((Lap("first"), 1), ("x", 2)), spend((Lap("only"), 4)), depth=1), timeline) as run:
        feed(run, [0])
        list(run.events())
    compute = [(span.stage, span.label, span.ms) for span in spans if span.kind == "compute" and span.ms]
    assert compute == [("s0", "first", 1000), ("s0", "result", 2000), ("s1", "only", 4000)]
    assert [span.stage for span in spans if span.kind == "wait"] == ["s0", "s1"]


def test_a_stage_lives_on_one_thread_that_is_pinned_before_it_loads():
    allowed = os.sched_getaffinity(0)
    calls = []

    class Watcher(Module, Stage):
        def note(self, *_):
            calls.append((self, threading.get_ident(), frozenset(os.sched_getaffinity(0))))
            return self

        def __iter__(self):
            return iter(())

        __call__ = warm_up = new_stage = process = finish = close = note

    pinned, free = Watcher(), Watcher()
    with running(
        [Node("a", pinned, placement=Placement(cpus=frozenset({max(allowed)}))), Node("b", free, ("a",))]
    ) as run:
        feed(run, [0])
        list(run.events())
    assert len(calls) == 11
    assert {(stage, mask) for stage, _, mask in calls} == {
        (pinned, frozenset({max(allowed)})),
        (free, frozenset(allowed)),
    }
    assert len({(stage, thread) for stage, thread, _ in calls}) == len({thread for _, thread, _ in calls}) == 2
    assert os.sched_getaffinity(0) == allowed


def test_a_failed_load_closes_what_was_opened():
    closed = []

    class Loads(Module):
        def __init__(self, placement):
            pass

        def close(self):
            closed.append(self)

    def fail(placement):
        raise MemoryError("no room")

    with pytest.raises(StageError, match="the b stage failed: MemoryError: no room"):
        Pipeline([Node("a", Loads), Node("b", fail, ("a",)), Node("c", Loads, ("b",))]).open()
    assert len(closed) == 1


def test_no_module_is_closed_while_another_computes():
    entered, gate, log = threading.Event(), threading.Event(), []

    def slow(item):
        entered.set()
        assert gate.wait(30)
        log.append("computed")
        yield from ()

    nodes = chain(forward, slow)
    nodes[0].load.close = lambda: log.append("closed")
    with running(nodes) as run:
        run.push(1, 1)
        assert entered.wait(30)
        threading.Timer(0.05, gate.set).start()  # invites the first module to close early
    assert log == ["computed", "closed"]


def test_modules_close_one_by_one():
    second_began, log = threading.Event(), []

    def close_first():
        log.append("first begins")
        second_began.wait(0.1)  # invites the second module to close meanwhile
        log.append("first ends")

    def close_second():
        log.append("second")
        second_began.set()

    nodes = chain(forward, emit)
    nodes[0].load.close, nodes[1].load.close = close_first, close_second
    with running(nodes):
        pass
    assert log == ["first begins", "first ends", "second"]


def test_a_call_is_answered_and_its_failure_is_raised_in_the_stage():
    def invert(numbers):
        return [1 / number for number in numbers]

    def work(item):
        yield Out(value=(yield from batched(invert, item)))

    with running(chain(work)) as run:
        feed(run, [2, 0])
        events = run.events()
        assert next(events).value == 0.5
        with pytest.raises(StageError, match="s0 stage failed at frame 2: ZeroDivisionError"):
            next(events)
