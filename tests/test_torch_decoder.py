"""The torch backend's decoders on the tiny bundle: plain, at fixed shapes, and captured."""

from dataclasses import replace

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Kind
from hypothesis import given
from hypothesis import strategies as st
from test_device_code import TARGETS, graphs  # noqa: F401 - a fixture
from torch.utils._pytree import tree_map_only

from omni_pipeline import ContextError, OmniError, Settings
from omni_pipeline.backends import check_llm, open_backend
from omni_pipeline.backends.torch import TorchBackend, weights
from omni_pipeline.backends.torch.code_decoder import BLOCK, CodeDecoder
from omni_pipeline.backends.torch.decoder import TorchDecoder
from omni_pipeline.backends.torch.sampler import draw, plan_draws
from omni_pipeline.backends.torch.shapes import Shapes
from omni_pipeline.llm.decoder import Feed, Generation, generate_on_host
from omni_pipeline.llm.sampling import DrawRules, draw_by_rules
from omni_pipeline.minicpm.bundle import END_CODE, Bundle
from omni_pipeline.minicpm.samplers import chat_code_rules, duplex_code_rules
from omni_pipeline.runtime.placement import Placement
from omni_pipeline.settings import Sampling
from omni_pipeline.weights.gguf_file import GgufFile, write_gguf

pytestmark = pytest.mark.usefixtures("graphs")
every_target = pytest.mark.parametrize(
    "target",
    [pytest.param(each, id=name, marks=[pytest.mark.slow] * each.capture) for name, each in TARGETS.items()],
)
DUPLEX, CHAT = duplex_code_rules(Sampling(), may_end=False), chat_code_rules(Sampling())


def llm(tiny, target, seats=1, context=64):
    return TorchDecoder(GgufFile(tiny), target, seats, context, longest=16)


def tts(tiny, target, seats=1, context=64):
    file = Bundle(tiny)["tts"]
    file.meta["llama.context_length"] = context
    return CodeDecoder(file, target, seats, longest=16)


def error(got, wanted):
    got, wanted = np.array(got), np.array(wanted)
    return (np.linalg.norm(got - wanted, axis=-1) / np.linalg.norm(wanted, axis=-1)).max()


def script(decoder, seat=0):
    """Parts, an eviction, a cut at the end, and a seat filled to its last position."""
    outputs = [decoder.step([Feed(seat, range(1, count + 1), hidden=True)])[0] for count in (37, 1, 5)]
    decoder.forget(seat, 4, 9)
    outputs += decoder.step([Feed(seat, [7, 8], hidden=True)])
    decoder.forget(seat, 30, 6)
    outputs += decoder.step([Feed(seat, range(34), hidden=True)])
    assert decoder.length(seat) == 64
    return [np.concatenate(output) for output in outputs]


def check_guesses(decoder):
    """Beside another seat. With parts of 16, a guess after 16 positions would begin a part."""
    assert not decoder.takes_guess(16)
    for count in (1, 13, 15, 17):
        assert decoder.takes_guess(count)
        for seat in range(3):
            decoder.clear(seat)
        before, after = (decoder.step([Feed(0, part, hidden=True)])[0] for part in (range(count), [9]))
        _, got = decoder.step([Feed(1, range(count)), Feed(2, [*range(count), 9], hidden=True, guessed=True)])
        assert error([got.logits_before_guess, got.logits], [before.logits, after.logits]) < 0.005
        assert error(got.hidden, after.hidden) < 0.005
        decoder.forget(2, count, 1)
        decoder.clear(1)
        decoder.step([Feed(1, range(count))])
        never_guessed, taken_back = decoder.step([Feed(1, [7]), Feed(2, [7])])
        assert error(taken_back.logits, never_guessed.logits) < 0.005


@every_target
def test_a_guess_gives_what_a_pass_of_its_own_would_and_can_be_taken_back(tiny, target):
    check_guesses(llm(tiny, target, seats=3))


def test_a_guess_does_so_on_llama_cpp_too(tiny):
    settings = Settings(context=64, conversations=3, micro_batch=16)
    check_guesses(open_backend(settings, ["llm"]).llm(GgufFile(tiny), Placement())[0])


@every_target
def test_the_llm_gives_what_llama_cpp_gives(tiny, target):
    theirs, _ = open_backend(Settings(context=64), ["llm"]).llm(GgufFile(tiny), Placement())
    ours = llm(tiny, target, seats=2)
    assert error(script(ours, seat=0), script(theirs)) < 0.01
    theirs.close()
    with pytest.raises(ContextError, match="needs 65"):
        ours.step([Feed(0, [1])])
    assert error(script(ours, seat=1), script(llm(tiny, TARGETS["tuned"]))) < 1e-5


@every_target
def test_a_seat_depends_neither_on_its_neighbours_nor_on_nan_that_was_cleared(tiny, target):
    def middle_seat(neighbour):
        decoder = llm(tiny, target, seats=3)
        decoder.step([Feed(1, [neighbour] * 20)])
        decoder.forget(1, 2, 18)
        decoder.clear(1)
        outputs = []
        for lengths in ((9, 4, 7), (1, 1, 1), (3, 1, 0)):
            feeds = [Feed(2, [neighbour] * lengths[0]), Feed(1, range(lengths[1])), Feed(0, [neighbour] * lengths[2])]
            outputs.append(decoder.step(feeds)[1].logits)
        return outputs

    beside_nan = middle_seat(np.full(512, np.nan, np.float32))
    assert np.array_equal(beside_nan, middle_seat(5))
    alone = llm(tiny, TARGETS["tuned"])
    assert error(beside_nan, [alone.step([Feed(0, range(count))])[0].logits for count in (4, 1, 1)]) < 1e-5


@given(st.integers(1, 256), st.integers(1, 256), st.data())
def test_every_pass_has_a_captured_shape(seats, longest, data):
    shapes = Shapes(seats, longest, 4096, fixed=True)
    lengths = data.draw(st.lists(st.integers(1, longest), max_size=seats))
    groups = shapes.groups(lengths)
    assert sorted(index for group in groups for index in group) == list(range(len(lengths)))
    for group in groups:
        assert shapes.fit(len(group), max(lengths[index] for index in group), 600) in set(shapes)


def draw_on_device(logits, generations):
    draws = tree_map_only(np.ndarray, torch.from_numpy, plan_draws(generations, len(generations), 1))
    return draw(torch.from_numpy(logits), draws, draws.recent, draws.uniforms)[:, 0].tolist()


@pytest.mark.parametrize("ranked", [False, True])
def test_the_device_draws_the_hosts_tokens_under_mixed_rules(ranked):
    rng = np.random.default_rng(0)
    logits = (rng.standard_normal((400, 50)) * rng.uniform(0.3, 6, (400, 1))).astype(np.float32)
    generations = []
    for _ in logits:
        rules = DrawRules(
            rng.choice([0, 0.8, 2]), rng.choice([1.05, 2, 1e-30]), rng.choice([4, 16]), 49, rng.random() < 0.5
        )
        if ranked and rng.random() < 0.7:
            rules = replace(rules, top_k=rng.choice([2, 25]), top_p=0.85, least=3)
        generations.append(Generation(0, [], rules, rng.integers(0, 50, rng.integers(20)).tolist(), rng.random(1)))
    wanted = [draw_by_rules(row, *each[2:4], each.uniforms[0]) for row, each in zip(logits, generations, strict=True)]
    assert draw_on_device(logits, generations) == wanted


def test_a_uniform_that_rounds_to_one_does_not_draw_a_forbidden_end():
    generation = Generation(0, [], DUPLEX, [], np.array([1 - 1e-12]))
    assert draw_on_device(np.zeros((1, END_CODE + 1), np.float32), [generation]) == [END_CODE - 1]


def codes_by(generate, decoder, all_rules, counts):
    """Each seat's codes, and the logits that follow them."""
    uniforms = np.random.default_rng(1).random((len(counts), max(counts)))
    codes = [[] for _ in counts]
    while generations := [
        Generation(seat, own[-1:] or range(3 + 9 * seat), rules, own, uniforms[seat, len(own) : count])
        for seat, (own, rules, count) in enumerate(zip(codes, all_rules, counts, strict=True))
        if len(own) < count and rules.stop not in own
    ]:
        for generation, drawn in zip(generations, generate(decoder, generations), strict=True):
            codes[generation.seat] += drawn
    return codes, [decoder.step([Feed(seat, [1])])[0].logits for seat in range(len(counts))]


@every_target
def test_blocks_give_the_codes_and_the_caches_of_single_steps(tiny, target, caplog):
    rules, counts = [DUPLEX, CHAT, DUPLEX], [13, 12, 15]
    free, _ = codes_by(generate_on_host, tts(tiny, TARGETS["tuned"], seats=3), rules, counts)
    rules[1] = replace(CHAT, stop=free[1][BLOCK + 1])  # it ends inside a block
    wanted_codes, wanted_logits = codes_by(generate_on_host, tts(tiny, TARGETS["tuned"], seats=3), rules, counts)
    codes, logits = codes_by(CodeDecoder.generate, tts(tiny, target, seats=3), rules, counts)
    assert codes == wanted_codes
    assert len(codes[1]) < counts[1]
    assert error(logits, wanted_logits) < 1e-5
    assert not caplog.text


@every_target
def test_a_block_reports_nan_in_its_own_seat_and_stops_at_the_seats_end(tiny, target):
    decoder = tts(tiny, target, seats=2, context=16)
    uniforms = np.full(25, 0.5)
    nan = np.full(128, np.nan, np.float32)
    full, broken = decoder.generate(
        [Generation(0, range(14), DUPLEX, [], uniforms), Generation(1, [nan] * 14, CHAT, [], uniforms)]
    )
    assert (len(full), decoder.length(0), broken) == (3, 16, [])


def test_a_pass_that_fails_half_way_leaves_nothing_in_a_cleared_seat(tiny):
    decoder = llm(tiny, TARGETS["fixed"])
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(decoder, "_head", lambda _: 1 / 0)
        decoder.step([Feed(0, [np.full(512, np.nan, np.float32)] * 9)])
    decoder.clear(0)
    assert np.isfinite(decoder.step([Feed(0, [1])])[0].logits).all()


@pytest.mark.parametrize("kind", [Kind.BF16, Kind.Q8_0, Kind.Q5_1, Kind.Q4_0])
def test_a_matrix_of_any_type_is_read_in_parts(tmp_path, monkeypatch, kind):
    values = np.random.default_rng(0).standard_normal((7, 64), np.float32)
    writer = gguf.GGUFWriter(tmp_path / "one.gguf", "llama")
    writer.add_tensor("matrix", gguf.quantize(values, kind), raw_dtype=kind)
    write_gguf(writer)
    monkeypatch.setattr(weights, "_VALUES_AT_ONCE", 3 * 64)
    got = weights.Loader(GgufFile(tmp_path / "one.gguf"), TARGETS["tuned"]).matrix("matrix", 7, 64)
    assert np.array_equal(got, gguf.dequantize(gguf.quantize(values, kind), kind))


@pytest.mark.parametrize(
    ("settings", "meta", "cause"),
    [
        ({"tensor_parallel": 3}, {}, "only 2 key heads"),
        ({"kv_cache": "q8_0"}, {}, "kv_cache is q8_0"),
        ({"gpu_layers": 1}, {}, "keeps a whole decoder on cuda:0"),
        ({}, {"general.architecture": "minicpm"}, "the architecture minicpm"),
        ({}, {"qwen3.rope.scaling.type": "yarn"}, "yarn RoPE scaling"),
        ({}, {"qwen3.block_count": 1}, "the tensor blk.1."),
        ({}, {"tokenizer.ggml.model": "llama"}, "the tokenizer llama"),
    ],
)
def test_what_only_llama_cpp_can_do_is_refused(tiny, settings, meta, cause):
    file = GgufFile(tiny)
    file.meta |= meta
    chosen = Settings(backend="torch", **settings)
    with pytest.raises(OmniError, match=cause):
        check_llm(file, chosen, "cuda:0")
        TorchBackend(chosen).llm(file, Placement())
