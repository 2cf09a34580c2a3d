"""Whole conversations through the real modules, on the tiny bundle."""

import gc
import os
import threading
import time
import weakref
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from helpers import REPLY, converse, loud, only, quiet, speech_of, text_of

from omni_pipeline import ContextError, Decision, Frame, Interrupted, OmniError, Options, Settings, Speech, open_engine
from omni_pipeline.backends.builtin import llama
from omni_pipeline.llm.decoder import input_rows
from omni_pipeline.minicpm.hearing import Hearing
from omni_pipeline.minicpm.input_stages import ApmModule, ApmStage, VpmStage
from omni_pipeline.minicpm.llm_stages import DuplexStage
from omni_pipeline.minicpm.speech_stages import FlowModule, FlowStage, TtsStage, VocoderStage
from omni_pipeline.runtime import run

STAGES = [VpmStage, ApmStage, DuplexStage, TtsStage, FlowStage, VocoderStage]
PICTURE = np.random.default_rng(0).integers(0, 256, (60, 90, 3), np.uint8)
TWO_TURNS = (Frame(loud(1), (PICTURE,)), loud(4), quiet(10))


def engine_with(model, **settings):
    return open_engine(Settings(model=model, device="cpu").changed(settings))


@pytest.fixture(scope="module")
def engine(tiny):
    with engine_with(tiny) as engine:
        yield engine


@pytest.fixture(scope="module")
def lockstep(tiny):
    depths = {f"stages.{name}.queue": 1 for name in ("vpm", "apm", "llm", "tts", "flow", "vocoder")}
    with engine_with(tiny, event_queue=1, **depths) as engine:
        yield engine


@pytest.fixture(scope="module")
def reference(engine):
    return converse(engine, *TWO_TURNS)


def test_the_scripted_conversation(reference):
    assert text_of(reference) == REPLY * 2
    assert [event.turn for event in only(Decision, reference)] == [-1] * 6 + [0] * 4 + [-1] + [1] * 4
    first = [(event.frame, len(event.samples), event.final) for event in only(Speech, reference) if event.turn == 0]
    assert first == [(7, 20160, False), (8, 24000, False), (9, 24000, False), (10, 24000, False), (10, 6720, True)]
    assert speech_of(reference).std() > 0.01


def test_talking_over_the_model_makes_it_yield(engine):
    events = converse(engine, quiet(5), loud(1))
    assert text_of(events) == "Hello there, friend this voice is only please go ahead"
    assert len(speech_of(events)) == 960 * (75 + 3)


@pytest.mark.parametrize("slow", [None, *STAGES])
@pytest.mark.parametrize("deep", [True, False])
@pytest.mark.slow
def test_speech_is_the_same_at_any_depth_pace_and_delay(engine, lockstep, reference, monkeypatch, deep, slow):
    if slow:
        process = slow.process
        monkeypatch.setattr(slow, "process", lambda *args: (time.sleep(0.04), process(*args))[1])
    events = converse(engine if deep else lockstep, *TWO_TURNS, interval_ms=0 if slow else 50)
    assert np.array_equal(speech_of(events), speech_of(reference))


@pytest.mark.parametrize("packet_ms", [20, 200, 1035])
def test_packet_size_makes_no_difference(engine, packet_ms):
    sound = np.r_[loud(3.5), quiet(3.2)]
    packets = np.split(sound, range(16 * packet_ms, len(sound), 16 * packet_ms))
    assert np.array_equal(speech_of(converse(engine, *packets)), speech_of(converse(engine, sound)))


@pytest.mark.slow
def test_the_picture_the_voice_the_prompt_and_the_seed_each_reach_the_speech(tiny, question, reference):
    cases = [({}, (loud(1), *TWO_TURNS[1:]))]
    cases += [(changes, TWO_TURNS) for changes in ({"seed": 1}, {"ref_audio": question}, {"assistant_prompt": "Hi"})]
    for changes, parts in cases:
        with engine_with(tiny, **changes) as engine:
            events = converse(engine, *parts)
        assert text_of(events) == REPLY * 2
        assert not np.array_equal(speech_of(events), speech_of(reference)), changes


def test_an_open_turn_is_flushed_or_finished_when_input_ends(engine):
    flushed, finished = (converse(engine, quiet(5), finish_reply=finish) for finish in (False, True))
    assert (text_of(flushed), len(speech_of(flushed))) == ("Hello there, friend this voice is only", 960 * 53)
    assert (text_of(finished), len(speech_of(finished))) == (REPLY, 960 * 103)
    assert only(Speech, flushed)[-1].final


def test_an_interruption_discards_the_turn_and_the_next_is_whole(engine, monkeypatch):
    gate, process = threading.Event(), VocoderStage.process
    monkeypatch.setattr(VocoderStage, "process", lambda *args: (gate.wait(30), process(*args))[1])
    with engine.start() as conversation:
        events = conversation.events()
        conversation.push(Frame(quiet(5)))
        before = [next(events) for _ in range(5)]
        conversation.interrupt()
        gate.set()
        conversation.play([Frame(quiet(5))], 0)
        after = list(events)
    assert text_of(before) == "Hello there, friend this voice is only"
    assert (type(after[0]), after[1].state, text_of(after)) == (Interrupted, "listen", REPLY)
    assert {event.turn for event in only(Speech, after)} == {1}
    assert len(speech_of(after)) == 960 * 103


def test_a_forced_frame_interrupts(engine):
    events = converse(engine, quiet(4), Frame(quiet(1), force_listen=True), quiet(4))
    assert text_of(events) == "Hello there, friend" + REPLY
    (cut,) = (index for index, event in enumerate(events) if isinstance(event, Interrupted))
    assert {event.turn for event in only(Speech, events[cut:])} == {1}


@pytest.mark.slow
def test_the_window_slides_under_a_turn_without_disturbing_it(tiny):
    with engine_with(tiny, context=140) as engine:
        events = converse(engine, quiet(3 + 5 * 7))  # the audio cache is emptied on the way, too
    assert text_of(events) == REPLY * 7
    assert len(speech_of(events)) == 7 * 960 * 103
    assert 100 < max(event.positions for event in only(Decision, events)) <= 140


@pytest.mark.parametrize("broken", STAGES)
@pytest.mark.slow
def test_a_failing_stage_ends_one_conversation_only(engine, reference, monkeypatch, broken):
    with monkeypatch.context() as patch, pytest.raises(OmniError, match=r"stage failed.*ZeroDivisionError"):
        patch.setattr(broken, "process", lambda *_: 1 / 0)
        converse(engine, *TWO_TURNS)
    assert np.array_equal(speech_of(converse(engine, *TWO_TURNS)), speech_of(reference))


def test_nan_in_the_cache_is_named_and_does_not_outlive_the_conversation(engine, reference, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(OmniError, match="llm stage failed at frame 4: NaN"):
        patch.setattr(llama, "input_rows", lambda *args: input_rows(*args) * np.nan)
        converse(engine, quiet(8))
    assert np.array_equal(speech_of(converse(engine, *TWO_TURNS)), speech_of(reference))


def test_misuse_is_refused(engine):
    with engine.start() as conversation:
        with pytest.raises(OmniError, match="one conversation at a time"):
            engine.start()
        for frame in (Frame(np.zeros(9, np.int16)), Frame(quiet(1) * np.nan), Frame(quiet(1), (PICTURE[..., 0],))):
            with pytest.raises(OmniError, match=r"sound|picture"):
                conversation.push(frame)
        conversation.end()
        with pytest.raises(OmniError, match="has ended"):
            conversation.push(Frame(quiet(1)))


def test_each_stages_pool_has_its_mask_and_its_thread_count(tiny, monkeypatch):
    import torch

    def tasks():
        return {int(path.name) for path in Path("/proc/self/task").iterdir()}

    allowed, counts = os.sched_getaffinity(0), {}
    if len(allowed) < 2:
        pytest.skip("needs two CPUs")
    for kind in (ApmModule, FlowModule):
        monkeypatch.setattr(kind, "warm_up", lambda self: counts.update({type(self): torch.get_num_threads()}))
    chosen = {"stages.vocoder.cpus": str(max(allowed)), "stages.vocoder.threads": 3}
    before = tasks()
    with engine_with(tiny, **chosen, **{"stages.apm.threads": 1, "stages.flow.threads": 2}) as engine:
        converse(engine, quiet(4))
        masks = [os.sched_getaffinity(task) for task in tasks() - before]
    assert masks.count({max(allowed)}) == 1 + 2 * 2  # the stage's thread, and two more for each of its two graphs
    assert all(mask in (allowed, {max(allowed)}) for mask in masks)
    assert counts == {ApmModule: 1, FlowModule: 2}


def test_the_whole_clip_path_is_warm_before_the_first_conversation(tiny, monkeypatch):
    encoded, clip = [], Hearing.clip

    def noted(hearing, samples):
        encoded.append((yield from clip(hearing, samples)))
        return encoded[-1]

    monkeypatch.setattr(Hearing, "clip", noted)
    with engine_with(tiny, speech=False, vision=False):
        assert encoded


def test_ctrl_c_during_a_start_leaves_the_seat_free(engine, reference, monkeypatch):
    def ctrl_c(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(run.Run, "barrier", ctrl_c)
        engine.start()
    assert text_of(converse(engine, quiet(7))) == REPLY


@pytest.mark.parametrize("held", [0, 0.5, 3])
def test_an_end_after_a_close_says_that_it_has_ended(engine, held):
    conversation = engine.start()
    conversation.close()
    with suppress(OmniError):
        conversation.push(Frame(quiet(held)))
    with pytest.raises(OmniError, match="has ended"):
        conversation.end()


def test_pushing_without_reading_is_an_error_and_loses_nothing(lockstep, monkeypatch):
    monkeypatch.setattr(run, "_UNREAD_S", 0.05)
    with lockstep.start() as conversation:
        with pytest.raises(OmniError, match="read them meanwhile"):
            conversation.push(Frame(loud(9)))
        conversation.play([], 0)
        time.sleep(0.2)  # `play` waits for a reader for as long as it takes
        assert [event.frame for event in conversation.events()] == list(range(1, 10))


def test_a_context_that_is_too_small_is_a_context_error_in_duplex_too(engine):
    with pytest.raises(ContextError, match="raise -c"):
        engine.start(options=Options(settings={"system_prompt": "x" * 5000}))


def test_an_engine_that_is_dropped_is_freed_after_its_last_conversation(tiny):
    before = set(threading.enumerate())
    conversation = engine_with(tiny, vision=False, speech=False).start()
    decoder = weakref.ref(conversation._engine._pipeline.modules["llm"].decoder)
    conversation.push(Frame(quiet(7)))
    conversation.end()
    events = conversation.events()
    del conversation
    gc.collect()
    assert text_of(list(events)) == REPLY
    gc.collect()
    for thread in set(threading.enumerate()) - before:
        thread.join(30)
    gc.collect()
    assert (set(threading.enumerate()) - before, decoder()) == (set(), None)
