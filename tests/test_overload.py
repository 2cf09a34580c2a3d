"""Live input on a host that is too slow. The modules are real, and their slowness is on a virtual clock."""

import json

import numpy as np
import pytest
from helpers import loud, only, quiet
from stand_ins import mute_vocoder, never_stop_talking
from virtual_time import virtual_time

from omni_pipeline import Decision, Dropped, Frame, Interrupted, Options, Settings, Speech, open_engine
from omni_pipeline.commands import duplex
from omni_pipeline.inputs import Opening
from omni_pipeline.minicpm.input_stages import ApmStage, VpmStage
from omni_pipeline.minicpm.llm_stages import DuplexStage
from omni_pipeline.minicpm.sight import Sight
from omni_pipeline.minicpm.speech_stages import TtsStage

PICTURE = np.zeros((28, 28, 3), np.uint8)
HEARD = Frame(loud(1), (PICTURE,))


@pytest.fixture
def clock(monkeypatch):
    mute_vocoder(monkeypatch)
    monkeypatch.setattr(Sight, "encode", lambda *_: np.zeros((64, 512), np.float32))
    with virtual_time(monkeypatch) as clock:
        yield clock


@pytest.fixture
def slow(clock, monkeypatch):
    def slow(stage, seconds):
        process = stage.process

        def delayed(self, item, *rest):
            if not isinstance(getattr(item, "source", item), Opening):
                clock.sleep(seconds(item) if callable(seconds) else seconds)
            return process(self, item, *rest)

        monkeypatch.setattr(stage, "process", delayed)

    return slow


@pytest.fixture
def talk(tiny, clock):
    def talk(frames, interval_ms=None, **settings):
        with (
            open_engine(Settings(model=tiny, device="cpu").changed(settings)) as engine,
            engine.start(options=Options(settings={"force_listen_count": 0})) as conversation,
        ):
            conversation.play(frames, interval_ms, finish_reply=False)
            return list(conversation.events())

    return talk


def in_real_time(clock, frames):
    """As from a device, whose sound waits for a reader that is late."""
    start = clock.now
    for second, frame in enumerate(frames):
        clock.sleep(start + second - clock.now)
        yield frame


def lags_s(events):
    return [event.time_ms / 1000 - (event.frame - 1) for event in events]


def test_a_slow_tts_keeps_its_lag_and_its_speech_whole(talk, slow, clock, tiny, monkeypatch):
    never_stop_talking(monkeypatch, tiny)
    slow(TtsStage, 1.3)
    events = talk(in_real_time(clock, [Frame(quiet(1))] * 60))
    answered, dropped = ([event.frame for event in only(kind, events)] for kind in (Decision, Dropped))
    assert sorted(answered + dropped) == list(range(1, 61))
    assert len(answered) == 50  # what the TTS manages in 59 s, and the five that are inside at the end
    assert max(lags_s(only(Speech, events)[:-1])) <= 5 * 1.3
    assert max(lags_s(only(Decision, events))) < 0.001
    assert sum(len(event.samples) for event in only(Speech, events)) == 960 * (25 * len(answered) + 3)


def test_one_slow_unit_delays_no_decision_and_drops_nothing(talk, slow, clock):
    slow(TtsStage, lambda words: 8 if words.ends_turn else 0)
    events = talk(in_real_time(clock, [Frame(quiet(1))] * 4 + [HEARD] * 10))
    assert max(lags_s(only(Speech, events))) == pytest.approx(8)
    assert (only(Dropped, events), max(lags_s(only(Decision, events))) < 0.001) == ([], True)


@pytest.mark.parametrize("queue", [1, 4])
def test_pictures_go_first_and_may_be_enough(talk, slow, clock, queue):
    slow(VpmStage, lambda step: 2.5 * len(step.pictures))
    events = talk(in_real_time(clock, [HEARD] * 20), **{f"stages.{name}.queue": queue for name in ("vpm", "apm")})
    assert {(event.pictures, event.samples) for event in only(Dropped, events)} == {(1, 0)}
    assert 0 < len(only(Dropped, events)) < len(only(Decision, events)) == 20
    assert max(lags_s(only(Decision, events))) <= 2.501


@pytest.mark.parametrize(("interval_ms", "settings"), [(1000, {}), (0, {}), (None, {"max_lag": 0})])
def test_a_file_loses_nothing_however_slow_the_host(talk, slow, interval_ms, settings):
    slow(DuplexStage, 3)
    events = talk([HEARD] * 15, interval_ms, **settings)
    assert (only(Dropped, events), np.diff([event.positions for event in events]).tolist()) == ([], [79] * 14)
    assert events[-1].time_ms == pytest.approx(45_000)


def test_a_burst_ahead_of_real_time_is_no_overload(talk, slow):
    slow(DuplexStage, 0.9)
    assert [type(event) for event in talk([HEARD] * 20)] == [Decision] * 20


def test_typed_text_and_a_forced_listen_outlive_an_overload(talk, slow, clock):
    slow(ApmStage, 20)
    frames = [Frame(loud(1))] * 6 + [Frame(loud(1), force_listen=True), Frame(loud(1), text="abc")]
    events = talk(in_real_time(clock, frames))
    assert [event.frame for event in only(Dropped, events)] == [6, 7]
    assert len(only(Interrupted, events)) == 1
    assert [event.frame for event in only(Decision, events)] == [1, 2, 3, 4, 5, 8]


def test_the_microphones_user_is_told_and_the_report_counts_every_drop(cli, tiny, slow, clock, tmp_path, monkeypatch):
    class Device(duplex.Microphone):
        has_pictures, overflows = True, 2
        __init__ = __exit__ = play = lambda *_: None

        def __enter__(self):
            return in_real_time(clock, [HEARD] * 20)

    monkeypatch.setattr(duplex, "Microphone", Device)
    slow(DuplexStage, 1.85)
    code, _, told = cli("duplex", "-m", tiny, "--mic", "-o", tmp_path)
    report = json.loads((tmp_path / "perf_report.json").read_text())
    run, drops = report["omni_pipeline"], report["drops"]
    lost = set(range(1, 21)) - {frame["frame_id"] for frame in report["frames"]}
    assert (code, run["frames_dropped"], run["frames_done"], run["microphone_overflows"]) == (0, 5, 15, 2)
    assert {drop["frame"] for drop in drops if drop["samples"]} == lost
    seen = np.diff([frame["n_past_after"] for frame in report["frames"]]).tolist().count(79) + 1
    assert run["pictures_dropped"] == sum(drop["pictures"] for drop in drops) == 20 - seen
    assert ["pictures are dropped" in told[0], "sound is dropped" in told[1], "5 of 20 frames" in told[2]] == [True] * 3

    cli("analyze", tmp_path, "--json", tmp_path / "analysis.json")
    result = json.loads((tmp_path / "analysis.json").read_text())
    assert result["frames"] == {"expected": None, "done": 15, "failed": 0, "dropped": 5}
    assert {"dropped_frames", "dropped_pictures"} <= {warning["code"] for warning in result["warnings"]}
