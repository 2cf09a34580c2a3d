import gzip
import json
from collections import Counter
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from omni_pipeline import OmniError
from omni_pipeline.llm.decoder import Output, generate_on_host
from omni_pipeline.llm.sampling import draw, draw_by_rules
from omni_pipeline.llm.seat import Seat
from omni_pipeline.llm.vocabulary import Vocabulary
from omni_pipeline.minicpm.bundle import END_CODE, Bundle
from omni_pipeline.minicpm.samplers import TokenSampler, duplex_code_rules
from omni_pipeline.runtime.batch import alone
from omni_pipeline.settings import Sampling

CHUNK, TURN, LISTEN, PAD, BAD, A, B = range(7)
IDS = {"<|chunk_eos|>": CHUNK, "<|turn_eos|>": TURN, "<|listen|>": LISTEN, "<|tts_pad|>": PAD}


def logits(values, size=7):
    result = np.full(size, -50, np.float32)
    result[list(values)] = list(values.values())
    return result


def sampler(**rules):
    return TokenSampler(Sampling(**rules), IDS, [BAD], np.random.default_rng(0))


def shares(function, count=4000):
    return {token: n / count for token, n in Counter(function() for _ in range(count)).items()}


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({"temperature": 1}, {0: 5, 1: 3, 2: 2}),
        ({"temperature": 0.5}, {0: 25, 1: 9, 2: 4}),
        ({"temperature": 1, "top_k": 2}, {0: 5, 1: 3}),
        ({"temperature": 1, "top_p": 0.6}, {0: 5, 1: 3}),
        ({"temperature": 1, "top_k": 2, "top_p": 0.6}, {0: 1}),
        ({"temperature": 0}, {0: 1}),
    ],
)
def test_draws_follow_the_distribution(options, weights):
    rng, scores = np.random.default_rng(0), np.log(np.array([5, 3, 2], np.float32))
    wanted = {token: weight / sum(weights.values()) for token, weight in weights.items()}
    assert shares(lambda: draw(scores, rng.random(), **options)) == pytest.approx(wanted, abs=0.03)


def test_the_chunk_ends_with_its_raw_probability_and_forbidden_tokens_never_come():
    sample, scores = sampler(temperature=0.1), logits({CHUNK: 0, PAD: 0, BAD: 0, A: 0})
    assert shares(lambda: sample(scores)) == pytest.approx({CHUNK: 0.25, A: 0.75}, abs=0.03)


def test_the_repetition_penalty_divides_whatever_the_sign_within_its_window():
    sample = sampler(temperature=0, repetition_window=1)
    assert [sample(logits({A: 10, B: 9.9})) for _ in range(3)] == [A, B, A]
    assert sample(logits({A: -10.1, B: -10})) == A


@pytest.mark.parametrize(("turn", "word"), [(10, 9.5), (-10, -10.5)])
def test_the_length_penalty_puts_off_the_end_of_a_turn(turn, word):
    scores = logits({TURN: turn, A: word})
    assert [sampler(temperature=0, length_penalty=penalty)(scores) for penalty in (1, 1.1)] == [TURN, A]


def test_listen_prob_scale_multiplies_the_odds_of_listening():
    sample = sampler(temperature=1, top_p=1, listen_prob_scale=3, repetition_penalty=1)
    assert shares(lambda: sample(logits({LISTEN: 0, A: 0})))[LISTEN] == pytest.approx(0.75, abs=0.03)


def test_codes_are_penalised_by_their_count_and_may_end_only_when_allowed():
    def greedy(values, chunk, may_end=False):
        rules = duplex_code_rules(Sampling(tts_temperature=0), may_end)
        return draw_by_rules(logits(values, END_CODE + 1), rules, chunk, 0.5)

    assert [greedy({1: 10, 2: 9.3}, chunk) for chunk in ([1], [1, 1], [1, 1] + [3] * 15)] == [1, 2, 1]
    assert [greedy({END_CODE: 9, 1: 0}, [], may_end) for may_end in (False, True)] == [1, END_CODE]


def test_nan_is_never_sampled():
    decoder = SimpleNamespace(
        capacity=9, nan_cause="", clear=lambda _: None, step=lambda _: [Output(logits({A: np.nan}))]
    )
    decoder.generate = partial(generate_on_host, decoder)
    seat, rules = Seat(decoder, 0), duplex_code_rules(Sampling(), may_end=True)
    for computing in (seat.feed([A]), seat.generate([A], rules, [], np.zeros(1))):
        with pytest.raises(OmniError, match="NaN or infinity in the logits"):
            alone(computing)


def test_the_makers_list_of_forbidden_tokens_wins_over_the_rule(tiny, tmp_path):
    vocabulary, config = Vocabulary(Bundle(tiny).llm), tmp_path / "tokenizer_config.json"
    pieces = {vocabulary.piece(token) for token in vocabulary.unspeakable(config)}
    assert pieces == {b"(", b")", b"\n", b"\r", b"\n\n"} | {bytes([byte]) for byte in range(128, 256)}
    config.write_text('{"bad_token_ids": [3, 5]}')
    assert vocabulary.unspeakable(config) == [3, 5]
    for text in ("{}", "<html>", '{"bad_token_ids": [99999]}'):
        config.write_text(text)
        with pytest.raises(OmniError, match=r"tokenizer_config\.json"):
            vocabulary.unspeakable(config)


@pytest.mark.slow
def test_the_rule_finds_all_but_five_of_the_makers_forbidden_tokens(shared, small, tmp_path):
    listed = set(json.loads(gzip.decompress((shared / "conformance/tokenizer/bad_token_ids.json.gz").read_bytes())))
    ruled = set(Vocabulary(Bundle(small).llm).unspeakable(tmp_path / "absent"))
    assert (len(listed), len(listed - ruled), len(ruled - listed)) == (6965, 5, 0)
