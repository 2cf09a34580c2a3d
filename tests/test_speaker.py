"""The TTS's turn, on the tiny bundle."""

import numpy as np
import pytest

from omni_pipeline import Settings
from omni_pipeline.backends.builtin import BuiltinBackend
from omni_pipeline.llm import decoder
from omni_pipeline.llm.seat import Seat
from omni_pipeline.minicpm import speaker as speaking
from omni_pipeline.minicpm.bundle import END_CODE, Bundle
from omni_pipeline.minicpm.speaker import Speaker
from omni_pipeline.minicpm.speech_stages import TtsModule
from omni_pipeline.runtime.batch import alone
from omni_pipeline.runtime.placement import Placement
from omni_pipeline.settings import Sampling

RULES = Sampling()


@pytest.fixture
def tts(tiny):
    module = TtsModule(BuiltinBackend(Settings()), Bundle(tiny), Placement())
    yield module
    module.close()


def turn(tts, words):
    seat, rng = Seat(tts.decoder, 0), np.random.default_rng(0)
    seat.clear()
    condition = tts.conditioner([1] * words, rng.standard_normal((words, 512), np.float32))
    return Speaker(seat, tts.conditioner, rng), seat, condition


def test_holding_back_a_code_and_reading_in_steps_leave_the_logits_alone(tts, monkeypatch):
    speaker, seat, condition = turn(tts, 3)
    script, seen = [*range(25), 0, END_CODE], []
    monkeypatch.setattr(decoder, "draw_by_rules", lambda logits, *_: seen.append(logits) or script.pop(0))
    assert alone(speaker.speak(condition, False, RULES)) == list(range(25))
    alone(speaker.read(condition[:2], RULES))
    assert alone(speaker.speak(condition[2:], True, RULES)) == [0]
    seat.clear()
    chunk = [*condition, tts.conditioner.audio_bos]
    np.testing.assert_allclose(seen[-2], alone(seat.feed([*chunk, *range(25), *chunk])).logits, atol=0.02)


@pytest.mark.parametrize("block", [4, 25])
def test_a_decoder_that_draws_in_blocks_gives_the_same_codes(tts, monkeypatch, block):
    def in_blocks(generations):
        (asked,), drawn = generations, []
        while len(drawn) < min(block, len(asked.uniforms)) and END_CODE not in drawn:
            rest = {"recent": [*asked.recent, *drawn], "uniforms": asked.uniforms[len(drawn) :]}
            step = asked._replace(positions=drawn[-1:] or asked.positions, **rest)
            drawn += decoder.generate_on_host(tts.decoder, [step])[0]
        return [drawn]

    def codes():
        speaker, _, condition = turn(tts, 3)
        return [alone(speaker.speak(condition, last, RULES)) for last in (False, False, True)], speaker.window.length

    one_by_one = codes()
    monkeypatch.setattr(tts.decoder, "generate", in_blocks)
    assert codes() == one_by_one


def test_the_spare_code_is_drawn_from_the_25th_codes_logits_and_then_thrown_away(tts, monkeypatch):
    spares = []
    draw = decoder.draw_by_rules
    monkeypatch.setattr(speaking, "draw_by_rules", lambda logits, *rest: spares.append(logits) or draw(logits, *rest))

    def chunks(spare_code):
        speaker, _, condition = turn(tts, 3)
        rules = Sampling(spare_code=spare_code)
        said = [(alone(speaker.speak(condition, False, rules)), speaker.codes_drawn) for _ in range(2)]
        return *zip(*said, strict=True), speaker.window.length, condition

    plain, plain_counts, plain_length, _ = chunks(False)
    assert (plain_counts, spares) == ((25, 25), [])
    codes, counts, length, condition = chunks(True)
    assert (codes[0], len(codes[1]), counts, length) == (plain[0], 25, (26, 26), plain_length)
    _, seat, _ = turn(tts, 3)
    expected = alone(seat.feed([*condition, tts.conditioner.audio_bos, *codes[0]])).logits
    np.testing.assert_allclose(spares[0], expected, atol=0.02)


@pytest.mark.slow
def test_the_tts_context_is_bounded(tts, monkeypatch):
    speaker, seat, condition = turn(tts, 18)
    monkeypatch.setattr(decoder, "draw_by_rules", lambda logits, *_: int(logits[:END_CODE].argmax()))
    for _ in range(100):  # 4400 positions
        assert len(alone(speaker.speak(condition, False, RULES))) == 25
    assert 3000 < speaker.window.length <= seat.capacity == 4096
