"""`lite`'s rules of turn-taking, phrasing and memory, without its models."""

import numpy as np
import pytest
from helpers import ROOT
from hypothesis import given
from hypothesis import strategies as st

from omni_pipeline import OmniError, Settings
from omni_pipeline.lite.phrases import Phrases
from omni_pipeline.lite.playback import Reply
from omni_pipeline.lite.turns import STEP, Began, Said, SpeechDetector, SpeechModel, Utterances
from omni_pipeline.media.recording import read_voice
from omni_pipeline.recipes.lite import Lite


def found(*runs):
    """`runs` are seconds of speech and of silence, in turn."""
    utterances = Utterances()
    scores = [1.0 - index % 2 for index, seconds in enumerate(runs) for _ in range(round(seconds * 16000 / STEP))]
    return [each for score in scores for each in utterances.add(np.full(STEP, score, np.float32), score)]


def test_short_bursts_never_add_up_to_talking():
    assert found(*[0.15, 0.4] * 10) == []


def test_a_pause_for_breath_does_not_end_the_turn():
    began, said = found(1, 0.4, 1, 1)
    assert began == Began()
    assert said.ends_turn
    assert said.samples.sum() == pytest.approx(32000, abs=STEP)


def test_a_long_turn_comes_in_pieces_that_whisper_can_take():
    pieces = [each for each in found(60, 1) if isinstance(each, Said)]
    assert [piece.ends_turn for piece in pieces] == [False, False, True]
    assert max(len(piece.samples) for piece in pieces) < 29.5 * 16000
    assert sum(piece.samples.sum() for piece in pieces) == pytest.approx(60 * 16000, abs=STEP)


def phrases_of(pieces):
    phrases = Phrases()
    return [*filter(None, map(phrases.add, pieces)), phrases.rest]


def test_where_phrases_end():
    pieces = ["Ask", " for", " Dr", ".", " Li", " at", " 3", ".", "5", ".", " Yes", ".", " Go"]
    assert phrases_of(pieces) == ["Ask for Dr. Li at 3.5.", " Yes.", " Go"]


@given(st.lists(st.text(" .,!ab\n", min_size=1, max_size=4)))
def test_phrases_lose_no_text(pieces):
    assert "".join(phrases_of(pieces)) == "".join(pieces)


def test_only_speech_that_was_made_and_played_counts_as_heard():
    reply = Reply(0)
    reply.plan("aaaa bbbb cccc", 1400)
    assert reply.play(1000) == ""
    reply.made(1400, final=True)
    assert reply.play(1000) == "aaaa bbbb"
    assert not reply.over
    assert reply.play(1000) == " cccc"
    assert reply.over


def test_two_streams_on_one_speech_model_each_score_as_they_do_alone():
    model = SpeechModel(1)
    spoken = read_voice(ROOT / "omni_pipeline/assets/question.wav")[: 40 * STEP].reshape(-1, STEP)
    streams = [spoken, spoken[::-1] / 50]
    alone = [list(map(SpeechDetector(model), steps)) for steps in streams]
    first, second = SpeechDetector(model), SpeechDetector(model)
    together = [(first(one), second(other)) for one, other in zip(*streams, strict=True)]
    assert together == list(zip(*alone, strict=True))
    assert max(alone[0]) > 0.9


def test_nan_from_the_speech_detector_is_never_taken_for_silence():
    detector = SpeechDetector(SpeechModel(1))
    detector._state[:] = np.nan
    with pytest.raises(OmniError, match="NaN or infinity in the speech detector"):
        detector(np.zeros(STEP, np.float32))


def test_speech_that_may_not_begin_is_kept_only_as_the_lead_of_what_does():
    utterances = Utterances()
    steps = [(1.0, False)] * 200 + [(1.0, True)] * 10 + [(0.0, True)] * 20
    began, said = [each for score, may in steps for each in utterances.add(np.ones(STEP, np.float32), score, may)]
    assert began == Began()
    assert len(said.samples) < 30 * STEP


@pytest.mark.parametrize(
    ("cpus", "placed", "shared"),
    [
        (2, {}, True),
        (64, {}, False),
        (16, {}, True),
        (16, {"threads": 8}, False),
        (4, {"stages.llm.cpus": "0-1", "stages.flow.cpus": "2-3", "stages.vocoder.cpus": "2-3"}, False),
        (4, {"stages.llm.cpus": "0-1", "stages.flow.cpus": "2-3", "stages.vocoder.cpus": "1-2"}, True),
    ],
)
def test_whether_the_llm_shares_cores_with_the_speech(monkeypatch, cpus, placed, shared):
    for module in ("recipes.lite", "devices.placing"):
        monkeypatch.setattr(f"omni_pipeline.{module}.allowed_cpus", lambda: frozenset(range(cpus)))
        monkeypatch.setattr(f"omni_pipeline.{module}.cpu_quota", lambda _: None)
    assert Lite(Settings(device="cpu", numa_node="off").changed(placed)).speech_shares_cores() == shared


def test_what_is_given_early_in_the_last_pause_is_the_whole_utterance():
    utterances, early, found = Utterances(), [], []
    for number, score in enumerate([1.0] * 20 + [0.0] * 10 + [1.0] * 20 + [0.0] * 20):
        found += utterances.add(np.full(STEP, number, np.float32), score)
        if (samples := utterances.early()) is not None:
            early.append(samples)
    assert len(early) == 2
    assert np.array_equal(early[1], found[-1].samples)
