"""What `lite`'s duplex conversation keeps in the LLM's cache, on a decoder whose cache the test can read."""

import re

import numpy as np
import pytest
from helpers import results_of
from test_dialogue import ListModel, Names

from omni_pipeline import ContextError, Settings
from omni_pipeline.inputs import Opening
from omni_pipeline.lite.input_stages import Question
from omni_pipeline.lite.llm_stages import QuestionStage
from omni_pipeline.lite.playback import Reply
from omni_pipeline.lite.speech_stages import Phrase
from omni_pipeline.llm import writer
from omni_pipeline.llm.decoder import Output
from omni_pipeline.llm.layout import ChatMl
from omni_pipeline.llm.prefix import RollingCache


class WordModel(ListModel):
    def tokenize(self, text):
        return [self.ids[word] for word in re.findall(r" ?\S+|\n", text)]

    def step(self, feeds):
        super().step(feeds)
        return [Output(np.zeros(999, np.float32))]


class Caller:
    def __init__(self, monkeypatch, capacity=4096):
        self.model, self.script = WordModel(Names(), capacity), []
        monkeypatch.setattr(writer, "draw", lambda *_: self.script.pop(0))
        self.stage = QuestionStage(RollingCache(self.model, 0), ChatMl(self.model, self.model.ids, "Help."))
        results_of(self.stage.process(Opening(Settings(), duplex=True)))

    def ask(self, question, answer, heard=None):
        """Return what was spoken, and how many positions the prefill had."""
        self.script = [*self.model.tokenize(answer), self.model.ids["<|im_end|>"]]
        reply, before = Reply(0), len(self.model.feeds)
        results = results_of(self.stage.process(Question(question, reply, Settings())))
        reply.heard = answer if heard is None else heard
        return "".join(each.text for each in results if isinstance(each, Phrase)), self.model.feeds[before][0]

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
    caller.ask("the time?", "Noon.")
    assert caller.held() == "[system:Help.][user:What is the time?][assistant:Noon."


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
