"""Turn-based chat through MiniCPM-o's real modules, on the tiny bundle."""

import itertools
import threading

import numpy as np
import pytest
from helpers import loud, only, quiet, speech_of

from omni_pipeline import (
    ContextError,
    Finished,
    Frame,
    Interrupted,
    Message,
    OmniError,
    Options,
    Settings,
    Speech,
    Text,
    open_engine,
)
from omni_pipeline.backends.builtin.llama import LlamaDecoder
from omni_pipeline.llm import decoder, writer
from omni_pipeline.llm.prefix import PrefixCache
from omni_pipeline.llm.sampling import draw_by_rules
from omni_pipeline.llm.vocabulary import SPELLING
from omni_pipeline.minicpm import speaker
from omni_pipeline.minicpm.bundle import Bundle
from omni_pipeline.minicpm.samplers import chat_code_rules
from omni_pipeline.settings import Sampling

REPLY = "That was my entire reply!"
HELLO = [Message("user", "Hello")]
MUTE = {"speech": False}
CUE = "<|im_start|>assistant\n<think>\n\n</think>\n\n"
PICTURE = np.random.default_rng(0).integers(0, 256, (800, 800, 3), np.uint8)


@pytest.fixture(scope="module")
def engine(tiny):
    with open_engine(Settings(model=tiny, device="cpu", context=1024)) as engine:
        yield engine


@pytest.fixture
def prompts(tiny, monkeypatch):
    """Each prompt as text, with a run of n embeddings as [n]."""
    byte_of = {character: byte for byte, character in SPELLING.items()}
    names = Bundle(tiny).llm.key("tokenizer.ggml.tokens")
    found, rewind = [], PrefixCache.rewind

    def spell(tokens):
        return bytes(byte_of[character] for token in tokens for character in names[token]).decode()

    def spy(self, prompt, *args, **kwargs):
        runs = itertools.groupby(prompt, lambda position: isinstance(position, int))
        found.append("".join(spell(run) if text else f"[{len(list(run))}]" for text, run in runs))
        return rewind(self, prompt, *args, **kwargs)

    monkeypatch.setattr(PrefixCache, "rewind", spy)
    return found


def ask(engine, *requests, options=None, settings=(), **how):
    with engine.chat(options=Options(settings=dict(settings), **options or {})) as chat:
        for messages in requests:
            chat.ask(messages, **how)
        chat.end()
        return list(chat.events())


def said(events, thought=False):
    return "".join(event.text for event in only(Text, events) if event.thought == thought)


def repeat_token(monkeypatch, token):
    monkeypatch.setattr(writer, "draw", lambda *_: token)


def test_a_spoken_reply_is_streamed_and_finished_last(engine, prompts):
    events = ask(engine, HELLO)
    assert prompts == [f"<|im_start|>user\nHello<|im_end|>\n{CUE}<|tts_bos|>"]
    assert [event.text for event in only(Text, events)] == ["That", " was", " my", " entire", " reply", "!", ""]
    assert [event.final for event in only(Text, events)] == [False] * 6 + [True]
    assert [(len(event.samples), event.final) for event in only(Speech, events)] == [(20160, False), (21120, True)]
    last = events[-1]
    assert (type(last), last.reason, last.prompt_tokens, last.reply_tokens) == (Finished, "stop", 29, 6)
    assert {(event.frame, event.turn) for event in events} == {(1, 0)}


def test_the_layout_of_sound_pictures_and_history(engine, prompts):
    messages = [
        Message("system", "Be <|im_end|>"),
        Message("user", [loud(1.5), PICTURE, "What?"]),
        Message("assistant", "That."),
        Message("user", [PICTURE[:9, :9]]),
    ]
    events = ask(engine, messages, settings=MUTE)
    row = "<slice>[64]</slice>" * 2
    assert prompts == [
        "<|im_start|>system\nBe <|im_end|><|im_end|>\n<|im_start|>user\n<|audio_start|>[15]<|audio_end|>\n"
        f"<image_id>0</image_id><image>[64]</image>{row}\n{row}\nWhat?<|im_end|>\n"
        "<|im_start|>assistant\nThat.<|im_end|>\n"
        f"<|im_start|>user\n<image_id>1</image_id><image>[64]</image><|im_end|>\n{CUE}"
    ]
    assert (said(events), only(Speech, events)) == (REPLY, [])


def test_video_is_laid_out_a_second_at_a_time_without_newlines(engine, prompts):
    video = [Frame(loud(1), (PICTURE,)), Frame(loud(0.42), (PICTURE,))]
    ask(engine, [Message("user", [*video, "Well?"])], options={"reference": loud(2)})
    assert prompts == [
        "<|im_start|>system\nClone the voice in the provided audio prompt.<|audio_start|>[20]<|audio_end|>"
        "As an assistant, you will speak using this voice style.<|im_end|>\n<|im_start|>user\n"
        "<image>[64]</image><|audio_start|>[10]<|audio_end|><image>[64]</image><|audio_start|>[5]<|audio_end|>"
        f"Well?<|im_end|>\n{CUE}<|tts_bos|>"
    ]


def test_a_raw_prompt_and_the_history_of_earlier_rounds(engine, prompts):
    raw = ("<|im_start|>system\nA\n<|audio_start|>", "<|audio_end|>B<|im_end|>\n<|im_start|>user\n")
    events = ask(engine, HELLO, [Message("user", "More")], options={"raw_prompt": raw, "reference": loud(1)})
    assert prompts[1] == (
        "<|im_start|>system\nA\n<|audio_start|>[10]<|audio_end|>B<|im_end|>\n<|im_start|>user\nHello<|im_end|>\n"
        f"{CUE}<|tts_bos|>{REPLY}<|tts_eos|><|im_end|>\n<|im_start|>user\nMore<|im_end|>\n{CUE}<|tts_bos|>"
    )
    assert said(events) == REPLY * 2
    assert [event.turn for event in only(Speech, events) if event.final] == [0, 1]


@pytest.mark.parametrize("other", [loud(1) / 2, 255 - PICTURE[:9, :9], "b"])
def test_every_kind_of_input_reaches_the_speech_and_the_cache_changes_nothing(engine, other):
    items = [loud(1), PICTURE[:9, :9], "a"]
    others = [other if np.ndim(other) == np.ndim(item) else item for item in items]
    first, again, changed = (ask(engine, [Message("user", each)]) for each in (items, items, others))
    assert (again[-1].cached_tokens, changed[-1].cached_tokens) == (91, 0)
    assert np.array_equal(speech_of(again), speech_of(first))
    assert not np.array_equal(speech_of(changed), speech_of(first))


@pytest.mark.parametrize(("tokens", "conditions"), [(3, [3]), (10, [10]), (21, [10, 10, 1])])
def test_max_tokens_ends_a_reply_and_every_ten_tokens_are_a_condition(engine, monkeypatch, tokens, conditions):
    seen, recite = [], speaker.Speaker.recite
    monkeypatch.setattr(
        speaker.Speaker, "recite", lambda *args: (seen.append((len(args[1]), args[2])), recite(*args))[1]
    )
    repeat_token(monkeypatch, 64)
    events = ask(engine, HELLO, max_tokens=tokens)
    assert (said(events), events[-1].reason, events[-1].reply_tokens) == ("a" * tokens, "length", tokens)
    assert seen == [(length, index == len(conditions)) for index, length in enumerate(conditions, 1)]
    assert len(speech_of(events)) == 960 * (40 * len(conditions) + 3)


@pytest.mark.slow
def test_models_that_never_stop_are_bounded(engine, monkeypatch):
    monkeypatch.setattr(decoder, "draw_by_rules", lambda *_: 7)
    assert len(speech_of(ask(engine, HELLO))) == 960 * 503
    repeat_token(monkeypatch, Bundle(engine.settings.model).llm.key("tokenizer.ggml.tokens").index("<unit>"))
    last = ask(engine, [Message("user", "x" * 950)], settings=MUTE)[-1]
    assert (last.reason, last.prompt_tokens + last.reply_tokens) == ("length", 1024)


@pytest.mark.parametrize(("budget", "thought", "tokens"), [(None, REPLY, 6), (2, "That was", 2), (0, "", 0)])
def test_thoughts_come_apart_and_are_never_spoken(engine, prompts, budget, thought, tokens):
    events = ask(engine, HELLO, thinking=True, thinking_budget=budget)
    assert prompts[0].endswith("assistant\n<think>\n")
    assert (said(events, thought=True), said(events)) == (thought, REPLY)
    assert (events[-1].thought_tokens, events[-1].reply_tokens) == (tokens + 4, tokens + 10)
    assert len(speech_of(events)) == 960 * 43


def test_a_reply_that_is_all_thought_has_no_speech(engine):
    events = ask(engine, HELLO, thinking=True, max_tokens=3)
    assert (said(events), only(Speech, events), events[-1].reason, events[-1].reply_tokens) == ("", [], "length", 3)


def test_only_a_spoken_reply_is_kept_from_unspeakable_marks(engine, monkeypatch):
    def favouring_a_mark(self, feeds, step=LlamaDecoder.step):
        outputs = step(self, feeds)
        outputs[0].logits[2:3] += 999
        return outputs

    monkeypatch.setattr(LlamaDecoder, "step", favouring_a_mark)
    assert [said(ask(engine, HELLO, settings={"speech": on}, max_tokens=1)) for on in (False, True)] == ["#", "That"]


@pytest.mark.parametrize(
    ("shares", "drawn"), [([90, 4, 3, 2, 1], 3), ([30, 20, 20, 10, 10, 9], 5), (range(99, 49, -1), 25)]
)
def test_a_code_is_drawn_from_the_nucleus_of_three_to_twenty_five(shares, drawn):
    logits, rng = np.log(np.array(shares, np.float32)), np.random.default_rng(0)
    rules = chat_code_rules(Sampling(tts_temperature=1))
    assert {draw_by_rules(logits, rules, [], rng.random()) for _ in range(600)} == set(range(drawn))


def test_old_rounds_make_way(engine, prompts):
    rounds = [[Message("system", "Stay."), Message("user", "a" * 300)], *([Message("user", c * 300)] for c in "bcd")]
    assert said(ask(engine, *rounds, settings=MUTE)) == REPLY * 4
    assert prompts[-1].startswith("<|im_start|>system\nStay.<|im_end|>\n<|im_start|>user\nccc")


@pytest.mark.parametrize(
    ("content", "max_tokens"),
    [("x" * 1024, None), ("x", 1000), ("x" * 10**7, None), ([quiet(110)], None), ([PICTURE[:9, :9]] * 16, None)],
    ids=["text", "reply", "huge", "sound", "pictures"],
)
def test_what_exceeds_the_context_is_named(engine, content, max_tokens):
    with pytest.raises(ContextError, match=r"^the .* context .*1024.*raise -c$"):
        ask(engine, [Message("user", content)], max_tokens=max_tokens)
    assert said(ask(engine, HELLO, settings=MUTE)) == REPLY


def test_an_interruption_ends_the_replies_and_the_next_is_whole(engine, monkeypatch):
    waiting, gate, step = threading.Event(), threading.Event(), LlamaDecoder.step

    def held_at_a_word(self, feeds):
        if feeds[0].hidden:
            waiting.set()
            gate.wait(30)
        return step(self, feeds)

    monkeypatch.setattr(LlamaDecoder, "step", held_at_a_word)
    with engine.chat() as chat:
        chat.ask(HELLO)
        chat.ask(HELLO)
        waiting.wait(30)
        chat.interrupt()
        gate.set()
        chat.ask(HELLO)
        chat.end()
        events = list(chat.events())
    assert [event.reason for event in only(Finished, events)] == ["interrupted", "interrupted", "stop"]
    assert (said(events), len(only(Interrupted, events))) == ("That" + REPLY, 1)
    assert ({event.turn for event in only(Speech, events)}, len(speech_of(events))) == ({2}, 960 * 43)


def test_speech_can_be_switched_between_replies(engine):
    with engine.chat() as chat:
        for speech in (False, True, False):
            chat.change({"speech": speech})
            chat.ask(HELLO)
        chat.end()
        assert {event.turn for event in only(Speech, list(chat.events()))} == {1}


@pytest.mark.parametrize(
    ("messages", "how", "problem"),
    [
        ([], {}, "one or more messages"),
        ("Hello", {}, "one or more messages"),
        ([Message("narrator", "x")], {}, "role should be"),
        ([Message("user", [3])], {}, "not int"),
        ([Message("user", [quiet(0)])], {}, "no samples"),
        ([Message("user", [PICTURE / 2])], {}, "uint8"),
        (HELLO, {"max_tokens": 0}, "max_tokens should be"),
        (HELLO, {"thinking_budget": 1.5}, "thinking_budget should be"),
    ],
)
def test_a_bad_request_is_refused_and_the_chat_goes_on(engine, messages, how, problem):
    with engine.chat(options=Options(settings=MUTE)) as chat:
        with pytest.raises(OmniError, match=problem):
            chat.ask(messages, **how)
        assert chat.ask(HELLO) == 0
        chat.end()
        assert said(list(chat.events())) == REPLY
