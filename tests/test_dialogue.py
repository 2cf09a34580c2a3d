"""The LLM's state machine and window, on a model whose cache is a list that the test can read."""

import numpy as np
import pytest
from helpers import results_of
from hypothesis import given
from hypothesis import strategies as st

from omni_pipeline import Decision, Interrupted, OmniError, Settings
from omni_pipeline.inputs import Opening, Step
from omni_pipeline.llm.decoder import NOT_ASKED, Output
from omni_pipeline.llm.prefix import PrefixCache
from omni_pipeline.minicpm.dialogue import Dialogue, Words
from omni_pipeline.runtime.batch import alone

SPEAK, LISTEN, CHUNK, TURN = "<|speak|>", "<|listen|>", "<|chunk_eos|>", "<|turn_eos|>"


class Names:
    def __init__(self):
        self.names = []

    def __getitem__(self, name):
        if name not in self.names:
            self.names.append(name)
        return self.names.index(name)

    def piece(self, token):
        name = self.names[token]
        return name if isinstance(name, bytes) else b"" if name.startswith("<") else name.encode()


class ListModel:
    """A decoder and a tokenizer. An embedding is a token's number, logits are a place, and a hidden state is both."""

    seats, nan_cause, guesses = 1, "", True

    def __init__(self, ids, capacity):
        self.ids, self.capacity = ids, capacity
        self.cache, self.feeds = [], []

    def tokenize(self, text):
        return [self.ids[text]] if text else []

    def step(self, feeds):
        ((_, positions, logits, hidden, guessed),) = feeds
        self.cache += [self.ids.names[int(np.ravel(each)[0])] for each in positions]
        self.feeds.append((len(positions), logits, hidden))
        assert len(self.cache) <= self.capacity
        state = np.array([self.ids[self.cache[-1]], len(self.cache) - 1], np.float32)
        places = np.arange(len(self.cache), dtype=np.float32)
        before = places[-2:-1] if guessed else NOT_ASKED
        return [Output(places[-1:] if logits else NOT_ASKED, state if hidden else NOT_ASKED, before)]

    def takes_guess(self, after):
        return self.guesses

    def length(self, seat):
        return len(self.cache)

    def forget(self, seat, first, count):
        assert first + count <= len(self.cache)
        del self.cache[first : first + count]

    def clear(self, seat):
        self.cache = []


class Talk:
    def __init__(self, capacity=4096, voice=None, **settings):
        self.ids, self.script = Names(), []
        self.model = ListModel(self.ids, capacity)
        self.settings = Settings().changed({"force_listen_count": 0} | settings)
        self.dialogue = Dialogue(PrefixCache(self.model, 0), self.model, self.ids, self)
        alone(self.dialogue.open(Opening(self.settings, duplex=True), voice and self.rows(voice)))

    def __call__(self, logits):
        assert logits.tolist() == [self.dialogue._window.length - 1]
        return self.ids[self.script.pop(0)]

    def follow(self, rules):
        """As the sampler, it follows only its script."""

    def rows(self, name):
        return np.array([[self.ids[name]]], np.float32)

    def unit(self, *script, pictures=(), cut=lambda: False, **frame):
        self.script = list(script)
        tiles = [[self.rows(tile) for tile in picture] for picture in pictures]
        step = Step(None, settings=self.settings, cut=cut, **frame)
        self.results = results_of(self.dialogue.unit(step, self.rows("sound"), tiles))
        assert not self.script
        (decision,) = (each for each in self.results if isinstance(each, Decision))
        self.words = [each for each in self.results if isinstance(each, Words)]
        return decision

    def spoken(self):
        return [[self.ids.names[token] for token in words.tokens] for words in self.words]


def test_the_system_prompt():
    assert "".join(Talk(voice="VOICE", assistant_prompt="Be brief.").model.cache) == (
        "<|im_start|>system\nStreaming Omni Conversation.\n<|audio_start|>VOICE<|audio_end|>Be brief.<|im_end|>"
    )
    assert "".join(Talk(system_prompt="Hi.").model.cache) == "<|im_start|>system\nHi.<|im_end|>"


def test_the_unit_layout_and_the_closing_tokens_ride_with_the_next_unit():
    talk = Talk()
    talk.unit(LISTEN, pictures=[["A", "a1", "a2"], ["B"]])
    talk.unit(LISTEN)
    assert "".join(talk.model.cache[3:]) == (
        "<unit><image>A</image><slice>a1</slice><slice>a2</slice><image>B</image>sound<|listen|></unit><unit>sound"
    )
    assert talk.model.feeds[1:] == [(14, True, False), (4, True, False)]


def test_the_first_units_listen_without_sampling_or_logits():
    talk = Talk(force_listen_count=2)
    assert [talk.unit().state, talk.unit().state, talk.unit(SPEAK, "hi", CHUNK).state] == ["listen", "listen", "speak"]
    assert [logits for _, logits, _ in talk.model.feeds[:4]] == [False, False, False, True]


def test_each_word_goes_to_the_tts_with_the_state_that_feeding_it_produced():
    talk = Talk()
    for script in ([SPEAK, "no", "no", CHUNK], [SPEAK, "no", TURN, CHUNK]):
        decision = talk.unit(*script)
        (words,) = talk.words
        assert talk.spoken() == [script[1:-1]]
        end = len(talk.model.cache)
        assert np.array(words.hidden).tolist() == [[words.tokens[0], end - 2], [words.tokens[1], end - 1]]
        assert (decision.turn, decision.ends_turn, words.ends_turn) == (0, TURN in script, TURN in script)
    assert talk.unit(SPEAK, "again", CHUNK).turn == 1


@pytest.mark.parametrize(
    ("script", "fed", "passes"),
    [
        ([SPEAK, "b", CHUNK], [SPEAK, "b"], [5, 1]),
        ([SPEAK, SPEAK, CHUNK], [SPEAK, SPEAK], [5, 1]),
        (["b", SPEAK, CHUNK], ["b", SPEAK], [5, 1, 1]),
        ([CHUNK], [], [5]),
    ],
)
def test_an_open_turns_first_token_rides_with_its_unit_and_is_taken_back_if_another_is_drawn(script, fed, passes):
    talk = Talk()
    talk.unit(SPEAK, "a", CHUNK)
    talk.model.feeds.clear()
    decision = talk.unit(*script)
    assert talk.model.cache[7:] == [CHUNK, "</unit>", "<unit>", "sound", *fed]
    assert [count for count, _, _ in talk.model.feeds] == passes
    assert decision.positions == len(talk.model.cache) + 2


def test_a_decoder_that_would_need_a_pass_for_it_gets_no_guess():
    talk = Talk()
    talk.model.guesses = False
    talk.unit(SPEAK, "a", CHUNK)
    talk.unit(SPEAK, "b", CHUNK)
    assert talk.model.feeds[-3:] == [(4, True, False), (1, True, True), (1, True, True)]


def test_listening_in_an_open_turn_becomes_tts_bos():
    talk = Talk()
    talk.unit(SPEAK, "a", CHUNK)
    assert talk.unit(LISTEN, "b", TURN, CHUNK).text == "b"
    assert talk.model.cache[-3:] == ["<|tts_bos|>", "b", TURN]


def test_no_words_is_idle_after_a_turn_and_speech_within_one():
    talk = Talk()
    assert (talk.unit(SPEAK, CHUNK).state, talk.words) == ("idle", [])
    assert talk.unit(LISTEN).state == "listen"
    talk.unit(SPEAK, "a", CHUNK)
    assert (talk.unit(SPEAK, CHUNK).state, talk.spoken()) == ("speak", [[]])


@pytest.mark.parametrize("script", [(SPEAK, "last", TURN, LISTEN), (TURN, CHUNK)])
def test_the_tts_hears_of_every_end_of_a_turn(script):
    talk = Talk()
    talk.unit(SPEAK, "a", CHUNK)
    assert talk.unit(*script).state == "speak"
    assert talk.words[-1].ends_turn


def test_a_unit_is_capped_and_handed_over_in_steps():
    talk = Talk(step_size=8)
    assert talk.unit(SPEAK, *"x" * 18).text == "x" * 18
    assert [(len(words.tokens), words.ends_unit) for words in talk.words] == [(8, False), (8, False), (2, True)]
    talk.unit(CHUNK)
    assert talk.model.cache[-5:] == ["x", CHUNK, "</unit>", "<unit>", "sound"]


@pytest.mark.parametrize("letter", ["x", "語"])
def test_a_token_that_would_make_28_characters_is_neither_said_nor_fed(letter):
    talk = Talk()
    assert talk.unit(SPEAK, letter * 26, "a", "b").text == letter * 26 + "a"
    assert talk.spoken() == [[letter * 26, "a"]]
    assert talk.unit(SPEAK, letter * 27, TURN, CHUNK).ends_turn  # each unit counts afresh, and marks count nothing
    assert talk.model.cache[-8:-3] == ["a", CHUNK, "</unit>", "<unit>", "sound"]


def test_the_cap_on_characters_is_a_setting_and_spares_the_first_token():
    assert Talk().unit("x" * 40, "a", CHUNK).text == "a"
    assert Talk(**{"sampling.max_unit_chars": 3}).unit(SPEAK, "a", "b", "c").text == "ab"
    assert Talk(**{"sampling.max_unit_chars": 0}).unit(SPEAK, "x" * 40, CHUNK).text == "x" * 40


@pytest.mark.parametrize("by_frame", [True, False])
def test_forced_listening_closes_an_open_turn(by_frame):
    talk, interruptions = Talk(), []
    talk.unit(SPEAK, "a", CHUNK, cut=lambda: bool(interruptions))
    if not by_frame:
        interruptions.append("after the unit")
    assert talk.unit(force_listen=by_frame).state == "listen"
    assert any(isinstance(each, Interrupted) for each in talk.results) == by_frame
    assert talk.unit(SPEAK, "b", CHUNK).turn == 1
    assert talk.model.cache[-8:-4] == ["sound", TURN, LISTEN, "</unit>"]


def test_an_interruption_stops_the_running_decode_at_its_next_token():
    talk = Talk()
    assert talk.unit(SPEAK, "a", cut=lambda: talk.model.cache[-1] == "a").text == "a"
    assert talk.unit(cut=lambda: True).state == "listen"
    assert not any(isinstance(each, Interrupted) for each in talk.results)
    assert talk.model.cache[-6:] == ["a", CHUNK, "</unit>", "<unit>", "sound", TURN]


def test_typed_text_follows_the_sound():
    talk = Talk()
    talk.unit(LISTEN, text="Look.")
    assert talk.model.cache[-3:] == ["<unit>", "sound", "Look."]


def test_a_character_may_span_two_units():
    talk, data = Talk(), "語".encode()
    assert [talk.unit(SPEAK, "a", data[:2], CHUNK).text, talk.unit(SPEAK, data[2:], CHUNK).text] == ["a", "語"]


@given(st.integers(40, 200), st.lists(st.tuples(st.integers(0, 12), st.integers(0, 4)), min_size=1, max_size=40))
def test_the_window_keeps_the_prompt_and_the_newest_whole_units(capacity, units):
    any_length = {"sampling.max_unit_chars": 0}
    talk, unbounded = Talk(capacity, **any_length), Talk(**any_length)
    for number, (words, pictures) in enumerate(units):
        for each in (unbounded, talk):
            decision = each.unit(SPEAK, *[f"w{number}"] * words, CHUNK, pictures=[["P"]] * pictures)
        cache, whole = talk.model.cache, unbounded.model.cache
        assert cache[:4] == [*whole[:3], "<unit>"]
        assert cache[3:] == whole[3 - len(cache) :]
        assert decision.positions == len(cache) + 2 <= capacity


def test_a_context_that_cannot_hold_a_unit_is_refused():
    with pytest.raises(OmniError, match=r"a context of 30 positions is too small.*-c"):
        Talk(30)
