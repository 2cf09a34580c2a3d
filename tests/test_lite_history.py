"""What `lite`'s duplex conversation keeps in the LLM's cache, on a decoder whose cache the test can read."""

import re

import numpy as np
import pytest
from helpers import results_of
from test_dialogue import ListModel, Names

from omni_pipeline import ContextError, Settings
from omni_pipeline.inputs import Opening
from omni_pipeline.lite.answering import ENGLISH_ONLY, QuestionStage
from omni_pipeline.lite.history import LiteHistory, Reader
from omni_pipeline.lite.items import CutIn, Question
from omni_pipeline.lite.playback import Reply
from omni_pipeline.lite.speech_stages import Phrase
from omni_pipeline.llm import writer
from omni_pipeline.llm.decoder import Output
from omni_pipeline.llm.layout import ChatMl
from omni_pipeline.llm.prefix import RollingCache
from omni_pipeline.runtime.stage import Drain


class PlainNames(Names):
    def parse(self, text):
        return [text]


class WordModel(ListModel):
    def tokenize(self, text):
        return [self.ids[word] for word in re.findall(r" ?\S+|\n", text)]

    def step(self, feeds):
        super().step(feeds)
        return [Output(np.zeros(999, np.float32))]


class Caller:
    def __init__(self, monkeypatch, capacity=4096, shared_cores=True):
        self.model, self.script, self.reply = WordModel(PlainNames(), capacity), [], None
        monkeypatch.setattr(writer, "draw", lambda *_: self.script.pop(0))
        reader = Reader(RollingCache(self.model, 0), ChatMl(self.model, self.model.ids, "Help."))
        self.stage = QuestionStage(LiteHistory(reader, None), shared_cores)
        results_of(self.stage.process(Opening(Settings(vision=False), duplex=True)))

    def ask(self, question, answer="", heard=None, cutting_in_at=None, **more):
        """Return what was spoken, and how many positions the prefill had."""
        self.script = [*self.model.tokenize(answer), self.model.ids["<|im_end|>"]]
        cut_in = None if cutting_in_at is None else CutIn(self.reply, cutting_in_at)
        self.reply, before = Reply(0), len(self.model.feeds)
        self.results = results_of(self.stage.process(Question(question, self.reply, Settings(), cut_in, **more)))
        self.reply.heard = answer if heard is None else heard
        spoken = "".join(each.again + each.text for each in self.results if isinstance(each, Phrase))
        return spoken, sum(feed[0] for feed in self.model.feeds[before : before + 1])

    def held(self):
        return "".join(self.model.cache).replace("<|im_start|>", "[").replace("<|im_end|>\n", "]").replace("\n", ":")


def test_only_what_was_heard_stays_and_nothing_is_fed_twice(monkeypatch):
    caller = Caller(monkeypatch)
    assert caller.ask("One?", "It is a long story.", heard="It is") == ("It is a long story.", 6)
    assert caller.ask("Two?", "Yes.") == ("Yes.", 11)
    assert caller.held() == "[system:Help.][user:One?][assistant:It is][user:Two?][assistant:Yes."


def test_a_question_whose_answer_was_never_heard_goes_on(monkeypatch):
    caller = Caller(monkeypatch)
    caller.ask("What is", "Sorry?", heard="")
    caller.ask("the time?", "Noon.", cutting_in_at=1.5)
    assert caller.held() == "[system:Help.][user:What is the time?][assistant:Noon."


@pytest.mark.parametrize(("first", "after_s"), [("What is.", 0.3), ("What is...", 2)])
def test_so_does_one_after_a_short_pause_whatever_was_heard(monkeypatch, first, after_s):
    caller = Caller(monkeypatch)
    caller.ask(first, "I'm not sure.", heard="I'm")
    caller.ask("the time?", "Noon.", cutting_in_at=after_s)
    assert caller.held() == "[system:Help.][user:What is the time?][assistant:Noon."


def test_a_question_that_was_cancelled_before_its_answer_is_forgotten(monkeypatch):
    caller = Caller(monkeypatch)
    caller.ask("One?", "Sorry?", heard="")
    caller.ask("Two?", "Yes.")
    assert caller.held() == "[system:Help.][user:Two?][assistant:Yes."


@pytest.mark.parametrize(
    ("words", "confidence"),
    [("", 0), ("Mm-hmm.", 1), ("Uh-huh, yeah.", 1), ("Oh, I see!", 1), ("[cough]", 1), ("and lemon.", 0.37)],
)
def test_after_a_backchannel_or_a_false_alarm_the_answer_goes_on(monkeypatch, words, confidence):
    caller = Caller(monkeypatch)
    caller.ask("Story?", "Once there was a keeper.", heard="Once there")
    spoken, fed = caller.ask(words, " was a keeper.", " was", cutting_in_at=4, confidence=confidence)
    assert (spoken, fed) == ("there was a keeper.", 1)
    assert caller.ask(words, " a keeper.", cutting_in_at=4, confidence=confidence)[0] == "was a keeper."
    caller.ask("Two?", "Yes.")
    assert caller.held() == "[system:Help.][user:Story?][assistant:Once there was a keeper.][user:Two?][assistant:Yes."


@pytest.mark.parametrize(("words", "heard"), [("Why?", "Once"), ("Okay, and Spain?", "Once"), ("Yes.", "Once more?")])
def test_other_words_over_an_answer_are_a_question(monkeypatch, words, heard):
    caller = Caller(monkeypatch)
    caller.ask("Story?", "Once more? Then", heard=heard)
    caller.ask(words, "So.", cutting_in_at=4)
    assert caller.held().endswith(f"[assistant:{heard}][user:{words}][assistant:So.")


@pytest.mark.parametrize(("words", "cutting_in_at"), [("Okay, stop.", 4), ("Wait.", 0.5), ("Um...", None), ("", None)])
def test_what_gets_no_answer(monkeypatch, words, cutting_in_at):
    caller = Caller(monkeypatch)
    caller.ask("Story?", "Once there was.", heard="Once")
    assert caller.ask(words, cutting_in_at=cutting_in_at, confidence=0.3) == ("", 0)
    assert (caller.reply.over, caller.reply.begun) == (True, False)


def test_another_language_never_reaches_the_model(monkeypatch):
    caller = Caller(monkeypatch)
    assert caller.ask("Quelle heure est-il ?", english=False) == (ENGLISH_ONLY, 0)
    caller.ask("Two?", "Yes.")
    assert caller.held() == "[system:Help.][user:Two?][assistant:Yes."


@pytest.mark.parametrize(("shared_cores", "waits"), [(True, 2), (False, 0)])
def test_the_llm_waits_for_each_phrase_only_on_shared_cores(monkeypatch, shared_cores, waits):
    caller = Caller(monkeypatch, shared_cores=shared_cores)
    caller.ask("Story?", "It was so. Then it ended. Yes.")
    assert sum(isinstance(each, Drain) for each in caller.results) == waits


def test_old_rounds_slide_out_without_the_later_ones_being_fed_again(monkeypatch):
    caller = Caller(monkeypatch, capacity=320)
    assert {caller.ask(f"Q{n}?", f"A{n}.")[1] for n in range(30)} == {6, 11}
    rounds = "".join(f"[user:Q{n}?][assistant:A{n}.]" for n in range(25, 30))
    assert caller.held() == f"[system:Help.]{rounds[:-1]}"


def test_a_long_question_keeps_its_end_and_a_long_answer_stops_at_a_sentence(monkeypatch):
    caller = Caller(monkeypatch, capacity=320)
    spoken, _ = caller.ask("so " * 500 + "why?", "It" + " just is so. It" * 60)
    assert (len(spoken.split()), spoken[-3:]) == (200, "so.")
    assert "so why?][assistant:It just" in caller.held()


def test_a_context_too_small_for_an_answer_is_refused(monkeypatch):
    with pytest.raises(ContextError, match="raise -c"):
        Caller(monkeypatch, capacity=280)
