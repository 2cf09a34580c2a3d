"""A stage that is stuck in its own code. The tests deal out the watchdog's ticks themselves."""

import itertools
import threading

import pytest
from test_runtime import chain, emit, feed, forward

from omni_pipeline.errors import StalledError
from omni_pipeline.runtime.pipeline import Pipeline
from omni_pipeline.runtime.timeline import Timeline
from omni_pipeline.runtime.watchdog import Pulse


def seconds_until_stalled(pulse, each_second=lambda: None):
    for second in range(1000):
        if pulse.stall:
            return second
        each_second()
        pulse.tick(1)
    return None


@pytest.mark.parametrize(
    ("cpu_share", "timeout_s", "expected"), [(0, None, 11), (1, None, 300), (0, 40, 40), (1, 3, 3)]
)
def test_a_sleeping_stage_is_given_up_soon_and_a_computing_one_late(cpu_share, timeout_s, expected):
    pulse = Pulse("tts", itertools.count(0, cpu_share).__next__, timeout_s)
    assert seconds_until_stalled(pulse) is None
    assert seconds_until_stalled(pulse, lambda: pulse.begin(lambda: 1)) is None
    pulse.begin(lambda: 7)
    assert seconds_until_stalled(pulse) == expected
    assert "the tts stage failed at frame 7: no progress in" in str(pulse.stall)


@pytest.mark.parametrize("where", ["process", "new_stage"])
def test_a_stall_is_named_holds_nobody_up_and_ends_when_the_stage_returns(monkeypatch, where):
    stuck, release, tick = threading.Event(), threading.Event(), Pulse.tick

    def hang(item=3):
        if item == 3 and not release.is_set():
            stuck.set()
            release.wait()
        return forward(item)

    # Time passes only once the first stage is held up behind the stuck one, which must not count against it.
    def ticks(pulse):
        if stuck.is_set() and not release.is_set() and (where == "new_stage" or run.fill()["s0"]):
            tick(pulse, 5)

    monkeypatch.setattr(Pulse, "tick", ticks)
    nodes = chain(forward, hang, emit, depth=1)
    if where == "new_stage":
        nodes[1].load.new_stage = lambda *_: hang() and nodes[1].load
    pipeline = Pipeline(nodes)
    pipeline.open()
    with pytest.raises(StalledError, match=r"the s1 stage failed.*no progress in 10 s"):
        run = pipeline.start(None, Timeline())
        feed(run, range(1, 9))
        list(run.events())
    with pytest.raises(StalledError):
        pipeline.start(None, Timeline())
    release.set()
    while pipeline.stall:
        threading.Event().wait(0.01)
    run = pipeline.start(None, Timeline())
    feed(run, [1, 2, 3])
    assert [event.value for event in run.events()] == [1, 2, 3]

    release.clear()
    stuck.clear()
    with pytest.raises(StalledError):
        run = pipeline.start(None, Timeline())
        feed(run, [3])
        list(run.events())
    pipeline.close()
    release.set()
