"""Many conversations on one engine, through the real modules: nothing that one does reaches another."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest
from helpers import REPLY, converse, loud, only, quiet, speech_of, text_of
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from test_chat import ask, said

from omni_pipeline import (
    BusyError,
    ContextError,
    Decision,
    Frame,
    Message,
    OmniError,
    Options,
    Recording,
    Settings,
    open_engine,
)
from omni_pipeline.backends.builtin import BuiltinBackend, llama
from omni_pipeline.commands.duplex import SAMPLE
from omni_pipeline.llm.decoder import Feed, input_rows
from omni_pipeline.minicpm.bundle import Bundle
from omni_pipeline.minicpm.hearing import Hearing
from omni_pipeline.runtime.placement import Placement

SEATS = 4
TURN = (loud(1), quiet(6))
POISON = 0.125  # a second of sound that begins with this sample becomes NaN inside the LLM


def test_a_decoders_seat_gives_the_same_whatever_its_neighbours_hold(tiny):
    decoder, _ = BuiltinBackend(Settings(conversations=SEATS, context=256)).llm(Bundle(tiny).llm, Placement())

    def outputs(neighbour):
        """Seat 1 is stepped over as padding, and lengths differ, so every row of seat 2 has strangers in its pass."""
        rng, found = np.random.default_rng(0), []
        for seat in range(SEATS):
            decoder.clear(seat)
        decoder.step([Feed(1, [neighbour] * 5)])
        for step, lengths in enumerate([(9, 12, 10), (1, 1, 1), (2, 1, 1), (13, 1, 1), (1, 1, 1)]):
            own = rng.integers(0, 200, lengths[1]).tolist()
            feeds = [Feed(0, [neighbour] * lengths[0]), Feed(2, own, hidden=True), Feed(3, [neighbour] * lengths[2])]
            found += decoder.step(feeds)[1]
            if step == 2:
                decoder.forget(0, 1, 4)
                decoder.forget(2, 2, 3)
        return np.concatenate(found)

    first = outputs(7)
    assert np.isfinite(first).all()
    for neighbour in (np.full(512, np.nan, np.float32), 99, np.full(512, 1e30, np.float32), 7):
        assert np.array_equal(outputs(neighbour), first)
    # The seats that held NaN are as new, and a batch gives what each feed gives alone.
    for seat in range(SEATS):
        decoder.clear(seat)
    feeds = [Feed(seat, [5, 6, 7, 8][: seat + 1], hidden=True, guessed=seat == 2) for seat in (3, 0, 2)]
    for feed, output in zip(feeds, decoder.step(feeds), strict=True):
        decoder.clear(1)
        (alone,) = decoder.step([feed._replace(seat=1)])
        for got, wanted in zip(output, alone, strict=True):
            assert np.linalg.norm(got - wanted) <= 0.01 * np.linalg.norm(wanted)
    decoder.close()


@pytest.fixture(scope="module")
def engine(tiny):
    second = Hearing.second

    def marked(self, samples):
        mel, embeddings = yield from second(self, samples)
        return mel, np.full_like(embeddings, POISON) if samples[0] == POISON else embeddings

    def poisoned(*arguments):
        rows = input_rows(*arguments)
        rows[(rows == POISON).all(axis=1)] = np.nan
        return rows

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Hearing, "second", marked)
        patch.setattr(llama, "input_rows", poisoned)
        with open_engine(Settings(model=tiny, device="cpu", context=512, conversations=SEATS, event_queue=4)) as engine:
            yield engine


@pytest.fixture(scope="module")
def expected(tiny):
    with open_engine(Settings(model=tiny, device="cpu", context=512, vision=False)) as engine:
        return converse(engine, *TURN)


def overflow(engine, frames):
    with pytest.raises(OmniError, match=r"llm stage failed.*NaN"):
        converse(engine, quiet(frames), np.full(16000, POISON, np.float32), quiet(4))


def overflow_unnoticed(engine, frames):
    """A forced listen asks for no logits, so nothing shows the NaN."""
    converse(engine, quiet(frames % 3), np.full(16000, POISON, np.float32))


def draw_wildly(engine, frames):
    wild = {"sampling.tts_repetition_penalty": 1e-9, "sampling.tts_temperature": 1e-9, "force_listen_count": 0}
    with engine.start(options=Options(settings=wild)) as conversation:
        conversation.play([Frame(quiet(frames + 1))], 0, finish_reply=False)
        assert len(speech_of(list(conversation.events())))


def overfill(engine, frames):
    with pytest.raises(ContextError):
        ask(engine, [Message("user", "x" * (600 + frames))])


def interrupt(engine, frames):
    with engine.start(options=Options(settings={"force_listen_count": 0})) as conversation:
        conversation.play([Frame(quiet(frames + 1))], 0, finish_reply=False)
        for event in conversation.events():
            if isinstance(event, Decision):
                conversation.interrupt()


def vanish(engine, frames):
    with engine.start(options=Options(settings={"system_prompt": "Other", "seed": frames})) as conversation:
        conversation.play([Frame(quiet(9))], 0)
        for _ in zip(range(frames + 3), conversation.events(), strict=False):
            pass


def chat(engine, frames):
    assert said(ask(engine, [Message("user", ["y" * 80 * frames, loud(1)])])) == "That was my entire reply!"


def behave(engine, frames):
    events = converse(engine, loud(frames + 3), quiet(5))
    assert (text_of(events), len(speech_of(events))) == (REPLY, 960 * 103)


def neighbours(*kinds):
    """For each of two other seats, what its users do one after another."""
    return st.lists(
        st.lists(st.tuples(st.sampled_from(kinds), st.integers(0, 4)), min_size=1, max_size=3), min_size=2, max_size=2
    )


def among(engine, others, own):
    """Run `own` while the others come and go, and while a reader that has stalled keeps the fourth seat."""
    with engine.start() as stalled, ThreadPoolExecutor(len(others)) as pool:
        stalled.play([Frame(quiet(6))], 0)
        visits = [pool.submit(lambda plan: [visit(engine, size) for visit, size in plan], plan) for plan in others]
        result = own()
        for visit in visits:
            visit.result()
    return result


def test_alone_among_many_seats_the_samples_are_what_they_were(engine, expected):
    assert np.array_equal(speech_of(converse(engine, *TURN)), speech_of(expected))
    with engine.start():
        assert np.array_equal(speech_of(converse(engine, *TURN)), speech_of(expected))


def check_seeded(engine, expected, others):
    events = among(engine, others, lambda: converse(engine, *TURN))
    assert [(each.state, each.text, each.positions) for each in only(Decision, events)] == [
        (each.state, each.text, each.positions) for each in only(Decision, expected)
    ]
    assert len(speech_of(events)) == len(speech_of(expected))
    # Every seat is then as good as new: with the engine to itself, a conversation has its exact samples in each.
    held = []
    for _ in range(SEATS):
        assert np.array_equal(speech_of(converse(engine, *TURN)), speech_of(expected))
        held.append(engine.start())
    with pytest.raises(BusyError):
        engine.start()
    for conversation in held:
        conversation.close()


def test_faults_in_other_seats_reach_neither_a_conversation_nor_the_next_user(engine, expected):
    first = [(overflow, 3), (vanish, 2), (draw_wildly, 1), (overflow_unnoticed, 1)]
    second = [(interrupt, 2), (overfill, 0), (chat, 2)]
    check_seeded(engine, expected, [first, second])
    assert max(engine.usage()["batches"]["llm"]) > 1


@pytest.mark.slow
@settings(max_examples=5, phases=[Phase.generate])
@given(neighbours(overflow, overflow_unnoticed, draw_wildly, overfill, interrupt, vanish, chat, behave))
def test_any_comings_and_goings_on_seeded_weights(engine, expected, others):
    check_seeded(engine, expected, others)


def test_a_prompt_is_reused_only_as_far_as_it_is_the_askers_own(engine):
    def cached(system, question):
        messages = [Message("system", system), Message("user", question)]
        return ask(engine, messages, settings={"speech": False})[-1].cached_tokens

    cached("Shared.", "My password is hunter2")
    assert cached("Shared.", "My password is hunter3") == len("system\nShared.") + 2
    assert cached("Another.", "My password is hunter3") == 0


def test_the_omni_backend_says_that_it_has_one_seat(tiny):
    with pytest.raises(OmniError, match="the omni backend has one seat"):
        open_engine(Settings(model=tiny, backend="omni", conversations=2))


PETS = ["Biscuit", "Pepper", "Waffles", "Oscar"]


@pytest.fixture(scope="module")
def lite(lite_models):
    with open_engine(
        Settings(conversations=SEATS, context=512, event_queue=4, vision=False).changed({"sampling.temperature": 0})
    ) as lite:
        yield lite


def remember(engine, pet):
    rounds = [Message("user", f"My dog is called {PETS[pet % 4]}.")], [Message("user", "What is my dog called?")]
    events = ask(engine, *rounds, settings={"speech": False}, max_tokens=16)
    answer = said([event for event in events if event.turn == 1])
    assert [name for name in PETS if name in answer] == [PETS[pet % 4]]


def overfill_lite(engine, size):
    with pytest.raises(ContextError):
        ask(engine, [Message("user", "seven eight " * (300 + size))])


def hang_up_in_a_story(engine, events):
    with engine.chat() as story, suppress(OmniError):
        story.ask([Message("user", "Tell a long story about Rome.")])
        for _ in zip(range(3 * events), story.events(), strict=False):
            pass
        story.interrupt()


@pytest.mark.slow
@settings(max_examples=4, phases=[Phase.generate])
@given(neighbours(remember, overfill_lite, hang_up_in_a_story))
def test_any_comings_and_goings_on_trained_weights(lite, others):
    def ask_aloud():
        with lite.start() as conversation:
            conversation.play(Recording(SAMPLE), 0)
            return list(conversation.events())

    assert text_of(among(lite, others, ask_aloud)) == "The capital of France is Paris."


@pytest.mark.slow
def test_chats_in_one_batch_each_keep_their_own_secret(lite):
    together = threading.Barrier(SEATS)
    with ThreadPoolExecutor(SEATS) as pool:
        list(pool.map(lambda pet: (together.wait(), remember(lite, pet)), range(SEATS)))
    assert max(lite.usage()["batches"]["llm"]) > 1
