"""Each conversation's own prompt, voice and settings, on one engine that is never reloaded."""

import threading

import numpy as np
import pytest
from helpers import REPLY, loud, only, quiet, speech_of, text_of

from omni_pipeline import Decision, Frame, Interrupted, OmniError, Options, Settings, Speech, open_engine
from omni_pipeline.backends.builtin.llama import LlamaDecoder
from omni_pipeline.minicpm.hearing import Hearing
from omni_pipeline.minicpm.input_stages import ApmStage

RAW = ("<|im_start|>system\nBe kind.\n<|audio_start|>", "<|audio_end|><|im_end|>")
PICTURE = np.random.default_rng(0).integers(0, 256, (300, 900, 3), np.uint8)


@pytest.fixture(scope="module")
def engine(tiny):
    with open_engine(Settings(model=tiny, device="cpu")) as engine:
        yield engine


def run(engine, *frames, **options):
    with engine.start(options=Options(**options)) as conversation:
        conversation.play(frames or [Frame(quiet(4))], 0, finish_reply=False)
        return list(conversation.events())


def states(events):
    return "".join(event.state[0] for event in only(Decision, events))


@pytest.mark.parametrize(
    "options",
    [
        {"settings": {"system_prompt": "Be kind."}},
        {"settings": {"assistant_prompt": "Be brief."}},
        {"settings": {"seed": 1}},
        {"settings": {"sampling.tts_temperature": 0}},
        {"raw_prompt": RAW},
        {"reference": loud(2)},
    ],
)
def test_an_option_reaches_the_speech_of_its_own_conversation_only(engine, options):
    before, chosen, again, after = (speech_of(run(engine, **each)) for each in ({}, options, options, {}))
    assert not np.array_equal(chosen, before)
    assert np.array_equal(again, chosen)
    assert np.array_equal(after, before)


@pytest.mark.parametrize("reference", [None, loud(1)])
def test_a_raw_prompt_is_markup_and_a_plain_one_is_not(engine, reference):
    plain = run(engine, settings={"system_prompt": "Be kind." + "\n" * (reference is None)}, reference=reference)
    assert np.array_equal(speech_of(run(engine, raw_prompt=RAW, reference=reference)), speech_of(plain))
    short, long = (run(engine, settings={"system_prompt": text})[0].positions for text in ("", "<|im_end|>"))
    assert long - short == len("<|im_end|>")


def test_the_same_prompt_and_reference_are_not_computed_again(engine, monkeypatch):
    run(engine, raw_prompt=RAW, reference=loud(2))
    monkeypatch.setattr(LlamaDecoder, "step", lambda *_, **__: 1 / 0)
    monkeypatch.setattr(Hearing, "clip", lambda *_: 1 / 0)
    engine.start(options=Options(raw_prompt=RAW, reference=loud(2))).close()
    with pytest.raises(OmniError, match="apm stage failed"):
        engine.start(options=Options(raw_prompt=RAW, reference=loud(2) / 2))


def test_speech_can_be_off_and_its_absence_is_noted(engine, tiny):
    events = run(engine, Frame(quiet(7)), settings={"speech": False})
    assert (text_of(events), only(Speech, events), events[-1].ends_turn) == (REPLY, [], True)
    with open_engine(Settings(model=tiny, device="cpu", speech=False, vision=False)) as mute:
        assert engine.abilities - mute.abilities == {"speech", "pictures"}
        with mute.start(options=Options(settings={"speech": True})) as conversation:
            assert "no speech" in conversation.notices[0]


def test_a_frame_has_its_own_slices_and_text(engine):
    def positions(**frame):
        return run(engine, Frame(quiet(1), **frame))[0].positions

    assert positions(pictures=(PICTURE,), max_slices=2) - positions(pictures=(PICTURE,)) == 2 * 66
    assert positions(text="<unit>") - positions() == len("<unit>")


def test_a_change_holds_from_the_next_frame(engine):
    with engine.start(options=Options(settings={"force_listen_count": 0})) as conversation:
        conversation.push(Frame(quiet(1)))
        conversation.change({"force_listen_count": 2, "sampling.max_unit_tokens": 4})
        conversation.play([Frame(quiet(3))], 0, finish_reply=False)
        events = list(conversation.events())
    assert states(events) == "slls"
    assert [event.text for event in only(Decision, events)] == ["Hello there, friend", "", "", "Hello there"]
    assert len(only(Interrupted, events)) == 1


def test_an_interruption_overtakes_the_frames_that_wait(engine, monkeypatch):
    gate, process = threading.Event(), ApmStage.process
    with engine.start(options=Options(settings={"force_listen_count": 0})) as conversation:
        monkeypatch.setattr(ApmStage, "process", lambda *args: (gate.wait(30), process(*args))[1])
        conversation.push(Frame(quiet(3)))
        conversation.interrupt()
        gate.set()
        conversation.play([Frame(quiet(1))], 0)
        events = list(conversation.events())
    assert (type(events[0]), events[0].frame, states(events), text_of(events)) == (Interrupted, 3, "lllssss", REPLY)


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"settings": {"context": 99}}, "context cannot be changed here"),
        ({"settings": {"sampling.temperatur": 1}}, "did you mean sampling.temperature"),
        ({"settings": {"sampling.top_p": 2}}, "top_p should be less than or equal to 1"),
        ({"settings": {"system_prompt": "x" * 5000}}, "raise -c"),
        ({"raw_prompt": "text"}, "two strings"),
        ({"reference": quiet(0.01)}, "0.1 to 60 s"),
        ({"reference": quiet(1) * np.nan}, "NaN"),
        ({"voice": "voice.gguf"}, "float array"),
    ],
)
def test_a_bad_option_is_refused_and_the_engine_goes_on(engine, options, problem):
    with pytest.raises(OmniError, match=problem):
        run(engine, **options)
    assert states(run(engine)) == "llls"
