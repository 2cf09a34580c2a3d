"""`lite`'s turn-based chat, and its conversations' own prompts, on its trained weights."""

import re
from contextlib import nullcontext

import numpy as np
import pytest
from helpers import ROOT, loud, only, quiet, speech_of, text_of, transcribe
from test_chat import ask, said

from omni_pipeline import Finished, Frame, Heard, Message, OmniError, Options, Recording, Settings, Speech, open_engine
from omni_pipeline.commands.duplex import SAMPLE
from omni_pipeline.media.recording import read_voice

MUTE = {"speech": False, "sampling.temperature": 0}
PIRATE = "You are a pirate. Begin every answer with 'Arr'."

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def engine(lite_models):
    with open_engine(Settings(vision=False)) as engine:
        yield engine


def talk(engine, **options):
    with engine.start(options=Options(**options)) as conversation:
        conversation.play(Recording(SAMPLE), 0)
        return list(conversation.events()), conversation.notices


def test_a_spoken_question_gets_a_spoken_answer(engine):
    events = ask(engine, [Message("system", ["Be brief.", loud(1)]), Message("user", list(Recording(SAMPLE)))])
    (heard,) = only(Heard, events)
    assert "capital of France" in heard.text
    assert "Paris" in said(events)
    assert "Paris" in transcribe(speech_of(events), 24000)
    assert (only(Speech, events)[-1].final, type(events[-1]), events[-1].reason) == (True, Finished, "stop")


def test_it_remembers_earlier_rounds_and_hears_nothing_in_silence(engine):
    rounds = [Message("user", ["My dog is called Biscuit.", quiet(2)])], [Message("user", "What is my dog called?")]
    events = ask(engine, *rounds, settings=MUTE, max_tokens=24)
    assert "Biscuit" in said([event for event in events if event.turn == 1])
    assert (only(Heard, events), only(Speech, events)) == ([], [])
    assert events[-1].cached_tokens > 0


def test_a_conversation_has_its_own_prompt_and_is_told_what_is_not_used(engine):
    raw = (f"<|im_start|>system\n{PIRATE}\n<|audio_start|>", "<|audio_end|><|im_end|>\n")
    plain, notices = talk(engine, settings=MUTE | {"system_prompt": PIRATE})
    assert ("Arr" in text_of(plain), only(Speech, plain), notices) == (True, [], [])
    events, notices = talk(engine, settings=MUTE | {"force_listen_count": 0}, raw_prompt=raw, reference=loud(1))
    assert text_of(events) == text_of(plain)
    assert notices == ["the lite engine has no use for a reference, force_listen_count"]
    assert "Paris" in said(ask(engine, [Message("user", [read_voice(SAMPLE)])], settings=MUTE))
    assert text_of(talk(engine, settings=MUTE)[0]) == "The capital of France is Paris."


def test_the_manuals_example(engine, monkeypatch, capsys):
    asking, reading_aloud = re.findall(r"```python\n(.*?)```", (ROOT / "docs/chat.md").read_text(), re.DOTALL)
    monkeypatch.chdir(SAMPLE.parent)
    monkeypatch.setattr("omni_pipeline.engine.engine.open_engine", lambda: nullcontext(engine))
    names = {}
    exec(asking, names)
    assert "Paris" in capsys.readouterr().out
    exec(reading_aloud, names)
    assert sum(map(len, names["pieces"])) > 24000


def test_what_it_cannot_do_is_refused(engine):
    with pytest.raises(OmniError, match="does not support pictures"):
        ask(engine, [Message("user", [np.zeros((9, 9, 3), np.uint8)])])
    with pytest.raises(OmniError, match="does not support thinking"):
        ask(engine, [Message("user", "Hi")], thinking=True)
    with engine.start() as conversation, pytest.raises(OmniError, match="does not support typing"):
        conversation.push(Frame(quiet(1), text="Hi"))
