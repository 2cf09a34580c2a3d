"""Several conversations on one worker, with stand-in stages. Order is forced with events, never with clocks."""

import threading
from dataclasses import dataclass

import pytest
from hypothesis import given
from hypothesis import strategies as st
from test_runtime import Out, Step, chain

from omni_pipeline import BusyError
from omni_pipeline.backends.builtin.llama_passes import plan_passes
from omni_pipeline.errors import StageError
from omni_pipeline.llm.decoder import Feed
from omni_pipeline.runtime.batch import batched
from omni_pipeline.runtime.pipeline import Pipeline
from omni_pipeline.runtime.stage import Event, Node
from omni_pipeline.runtime.timeline import Timeline


@dataclass(frozen=True, kw_only=True)
class Played(Event):
    ms: float

    def _playback(self):
        return self.ms, True


class Echo:
    """A module that notes its batches. The item "hold" keeps the worker busy until `gate` opens."""

    def __init__(self, seats):
        self.batches, self.holding, self.gate = [], threading.Event(), threading.Event()
        self.pipeline = Pipeline([Node("echo", Step(self.work))], seats=seats)
        self.pipeline.open()

    def compute(self, items):
        self.batches.append(sorted(items))
        return items

    def work(self, item):
        if item == "hold":
            self.holding.set()
            assert self.gate.wait(30)
        elif isinstance(item, int):
            yield Played(ms=item)
        else:
            answer = yield from batched(self.compute, item, apart=item.startswith("long"))
            yield Out(value=1 / 0 if answer == "bad" else answer)

    def start(self, patience_ms=0, observer=None):
        timeline = Timeline()
        timeline.start(observer)
        return self.pipeline.start(None, timeline, patience_ms)

    def at_once(self, items):
        """Give each run its item while the worker is busy."""
        holder = self.start()
        holder.push("hold", 1)
        assert self.holding.wait(30)
        for run, item in items.items():
            run.push(item, 1)
            run.end()
        self.gate.set()


@pytest.fixture
def echo():
    echo = Echo(seats=5)
    yield echo
    echo.pipeline.close()


def values(run):
    return [event.value for event in run.events() if isinstance(event, Out)]


def test_waiting_calls_are_one_batch_and_a_fault_stays_with_its_conversation(echo):
    first, broken, third = (echo.start() for _ in range(3))
    echo.at_once({first: "a", broken: "bad", third: "c"})
    assert (values(first), values(third), echo.batches) == (["a"], ["c"], [["a", "bad", "c"]])
    assert echo.pipeline.batches() == {"echo": {3: 1}}
    with pytest.raises(StageError, match="ZeroDivisionError"):
        values(broken)


def test_the_conversation_that_runs_out_of_speech_soonest_goes_first(echo):
    runs = {"long chat": echo.start(patience_ms=2e6)}
    for name, buffered_ms in {"long rich": 3_000_000, "long poor": 1_000_000}.items():
        runs[name] = echo.start()
        runs[name].push(buffered_ms, 1)
        runs[name].barrier("echo")
    runs["fresh"] = echo.start()
    echo.at_once({run: name for name, run in runs.items()})
    assert [values(run) for run in runs.values()] == [[name] for name in runs]
    assert echo.batches == [["fresh"], ["long poor"], ["long chat"], ["long rich"]]


def test_waiting_for_anothers_work_is_a_span_of_its_own(echo, monkeypatch):
    spans, compute = [], echo.compute
    echo.compute = lambda items: threading.Event().wait(0.2 if items == ["long"] else 0) or compute(items)
    urgent, patient = echo.start(), echo.start(patience_ms=1e6, observer=spans.append)
    echo.at_once({urgent: "long", patient: "short"})
    assert values(patient) == ["short"]
    batch, computed = [span for span in spans if span.kind != "wait"][:2]
    assert (batch.kind, computed.kind, computed.start_ms) == ("batch", "compute", batch.end_ms)
    assert batch.ms >= 200


def test_a_reader_that_stalls_holds_up_nobody_else():
    pipeline = Pipeline(chain(range, lambda item: iter([Out(value=item)]), depth=1), event_queue=1, seats=2)
    pipeline.open()
    stalled, reading = (pipeline.start(None, Timeline()) for _ in range(2))
    for run in (stalled, reading):
        run.push(50, 1, wait=False)
        run.end()
    assert values(reading) == values(stalled) == list(range(50))
    pipeline.close()


def test_no_more_conversations_are_admitted_than_there_are_seats(echo):
    together, admitted, refused = threading.Barrier(12), [], []

    def start():
        together.wait()
        try:
            admitted.append(echo.start())
        except BusyError as error:
            refused.append(str(error))

    threads = [threading.Thread(target=start) for _ in range(12)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (len(admitted), len(refused), echo.pipeline.seats_taken()) == (5, 7, 5)
    assert "holds 5 conversations at a time" in refused[0]
    admitted[2].stop()
    echo.start()


@given(st.dictionaries(st.integers(0, 7), st.integers(1, 40), min_size=1), st.integers(0, 16), st.data())
def test_passes_hold_each_feed_once_and_fit(lengths, rows_per_pass, data):
    room = [data.draw(st.integers(lengths.get(seat, 0), 60)) for seat in range(8)]
    passes = plan_passes([Feed(seat, [0] * length) for seat, length in lengths.items()], room, 64, rows_per_pass)
    assert sorted(feed.seat for each in passes for feed in each.feeds) == sorted(lengths)
    assert all(each.rows <= 64 for each in passes)
    for each in passes:  # in the order in which they run
        assert all(each.length <= room[seat] for seat in each.seats)
        for feed in each.feeds:
            room[feed.seat] -= len(feed.positions)
    assert sum(each.rows + rows_per_pass for each in passes) <= sum(lengths.values()) + rows_per_pass * len(lengths)


def test_no_padding_goes_where_an_earlier_pass_has_filled_the_seat():
    feeds = [Feed(seat, [0] * length) for seat, length in {1: 1, 7: 1, 0: 3, 2: 3}.items()]
    assert [each.seats for each in plan_passes(feeds, [99, 3, *[99] * 6], 256, 8)] == [
        range(1, 8),
        range(1),
        range(2, 3),
    ]


def test_single_rows_share_one_pass_across_idle_seats():
    feeds = [Feed(seat, [0] * length) for seat, length in {0: 1, 2: 13, 3: 12, 5: 1, 7: 1}.items()]
    assert [(each.seats, each.length) for each in plan_passes(feeds, [99] * 8, 256, 8)] == [
        (range(8), 1),
        (range(2, 4), 13),
    ]
