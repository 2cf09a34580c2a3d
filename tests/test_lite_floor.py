"""Who has the floor in a conversation with `lite`, on its trained weights."""

import numpy as np
import pytest
from helpers import converse, only, quiet, speech_of, text_of
from lite_inputs import say, sound_of
from soxr import resample
from test_chat import ask, said

from omni_pipeline import Decision, Frame, Heard, Interrupted, Message, Settings, Speech, open_engine
from omni_pipeline.commands.duplex import SAMPLE
from omni_pipeline.lite.answering import ENGLISH_ONLY

pytestmark = pytest.mark.slow

SKY = "Why is the sky blue?"


@pytest.fixture(scope="module")
def engine(lite_models):
    with open_engine(Settings(vision=False).changed({"sampling.temperature": 0})) as engine:
        yield engine


@pytest.fixture(scope="module")
def plain(engine):
    """An answer of several seconds that nobody disturbs."""
    return converse(engine, say(SKY), finish_reply=True)


def over_the_answer(plain, *sounds):
    """The question, and then each sound, the given seconds into the answer."""
    start = 1600 * (next(event.frame for event in only(Decision, plain) if event.state == "speak") - 1)
    mix = np.concatenate([say(SKY), quiet(3 + max(after_s + len(sound) / 16000 for after_s, sound in sounds))])
    for after_s, sound in sounds:
        mix[start + round(16000 * after_s) :][: len(sound)] += sound
    return mix


def echo_of(plain):
    return 0.15, 0.1 * resample(speech_of(plain), 24000, 16000)


def test_after_a_backchannel_the_answer_goes_on(engine, plain, shared):
    hum = sound_of(shared / "inputs/field/mm-hmm.wav")[8 * 16000 : 10 * 16000]
    events = converse(engine, over_the_answer(plain, (1.5, hum)), finish_reply=True)
    assert len(only(Interrupted, events)) == 1
    assert text_of(events).split()[:14] == text_of(plain).split()[:14]
    assert only(Speech, events)[-1].final


def test_its_own_echo_does_not_stop_it(engine, plain):
    events = converse(engine, over_the_answer(plain, echo_of(plain)), finish_reply=True)
    assert (only(Interrupted, events), len(only(Heard, events))) == ([], 1)
    assert text_of(events) == text_of(plain)


def test_a_question_over_that_echo_stops_it_within_half_a_second(engine, plain):
    question = say("Stop. What is the capital of Italy?")
    question = question[np.flatnonzero(np.abs(question) > 0.01)[0] :]
    delay, echo = echo_of(plain)
    events = converse(engine, over_the_answer(plain, (delay, echo[:40000]), (2, question)), finish_reply=True)
    (cut,) = only(Interrupted, events)
    assert 2 < cut.heard_samples / 24000 <= 2.5
    assert text_of(events).endswith("Rome.")


def test_a_question_with_a_pause_in_it_is_one_question(engine, shared):
    events = converse(engine, sound_of(shared / "inputs/field/pause.flac"), finish_reply=True)
    assert len(only(Heard, events)) == 2
    assert "Madrid" in text_of([event for event in only(Decision, events) if event.turn == 1])


def test_a_question_that_is_cancelled_before_its_answer_is_not_joined_to_the_next(engine, plain):
    ended = next(event.frame for event in only(Heard, plain))

    def frames():
        yield Frame(np.concatenate([say(SKY), quiet(3)])[: 1600 * ended])
        conversation.interrupt()
        yield Frame(sound_of(SAMPLE))

    with engine.start() as conversation:
        conversation.play(frames(), 0)
        assert text_of(list(conversation.events())) == "The capital of France is Paris."


def test_mandarin_is_told_that_it_knows_english_only(engine, shared):
    mandarin = sound_of(shared / "inputs/duplex_omni_test_case/default_ref_audio.wav")
    assert text_of(converse(engine, mandarin, finish_reply=True)) == ENGLISH_ONLY
    assert said(ask(engine, [Message("user", [mandarin])], settings={"speech": False})) == ENGLISH_ONLY
