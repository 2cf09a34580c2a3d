"""InfLLM-V2 against dense attention, and against the paper's steps written as plain loops."""

import numpy as np
import pytest
import torch
from test_device_code import TARGETS, graphs  # noqa: F401 - a fixture
from test_torch_decoder import error, every_target, script

from omni_pipeline import OmniError, Settings
from omni_pipeline.backends import check_llm
from omni_pipeline.backends.torch import TorchBackend
from omni_pipeline.backends.torch.cache import Cache, Rows
from omni_pipeline.backends.torch.decoder import Features, TorchDecoder
from omni_pipeline.backends.torch.dimensions import Dimensions, Waves
from omni_pipeline.backends.torch.sparse.attention import SparseAttention
from omni_pipeline.llm.decoder import Feed
from omni_pipeline.runtime.placement import Placement
from omni_pipeline.weights.gguf_file import GgufFile
from omni_pipeline.weights.hf_config import SparseConfig

pytestmark = pytest.mark.usefixtures("graphs")
SMALL = SparseConfig(kernel_size=4, kernel_stride=2, block_size=8, window_size=16, topk=4, dense_len=70)
FEW = SparseConfig(kernel_size=2, kernel_stride=1, block_size=4, window_size=4, topk=3, dense_len=21)
KEY_HEADS, GROUP, SIZE = 2, 3, 16


def slow_blocks(queries, keys, config):
    """For one position and key head: its group's queries, and the keys up to its own."""
    own = (len(keys) - 1) // config.block_size
    if len(keys) <= config.dense_len:
        return list(range(own + 1))

    def means(kernel, stride):
        return np.array([keys[first : first + kernel].mean(0) for first in range(0, len(keys) - kernel + 1, stride)])

    fine = means(config.kernel_size, config.kernel_stride)
    coarse = means(4 * config.kernel_size, 4 * config.kernel_stride)
    windows = sum(np.exp(fine @ query / SIZE**0.5) / np.exp(coarse @ query / SIZE**0.5).sum() for query in queries)
    scores = []
    for block in range(own + 1):
        forced = block < config.init_blocks or own - block <= config.window_size // config.block_size
        scores.append(np.inf if forced else windows[max(4 * block - 1, 0) : 4 * block + 4].max())
    best = sorted(range(own + 1), key=lambda block: -scores[block])
    return sorted(best[: config.topk + config.window_size // config.block_size])


def slow_attention(queries, keys, values, blocks, block_size):
    kept = [position for position in range(len(keys)) if position // block_size in blocks]
    scores = queries @ keys[kept].T / SIZE**0.5
    weights = np.exp(scores - scores.max(1, keepdims=True))
    return weights @ values[kept] / weights.sum(1, keepdims=True)


def in_chunks(query, new, chunk, config, target):
    """Each position's output and chosen blocks, in the second of two seats."""
    cache = Cache(Dimensions("llama", 1, 0, 0, KEY_HEADS, SIZE, 0, Waves(1), 0), target, 2, len(query), spare=1024)
    attention = SparseAttention(cache, target, GROUP, config)
    outputs, blocks = [], []
    for first in range(0, len(query), chunk):
        some = slice(first, first + chunk)
        count = len(query[some])
        rows = Rows(*torch.tensor([[1], [first], [count]]), len(query) if target.fixed else first + count, None)
        access = cache.access(rows, count)
        outputs += attention.for_pass(rows, access)(0, query[None, some], new[None, some])[0]
        chosen = attention.choose(0, query[None, some], rows, access.positions)[0].transpose(0, 1)
        blocks += [[head.nonzero()[:, 0].tolist() for head in position] for position in chosen]
    return torch.stack(outputs).view(len(query), KEY_HEADS, GROUP, SIZE).numpy(), blocks


def inputs(length):
    generator = torch.Generator().manual_seed(0)
    query = 2 * torch.randn(length, KEY_HEADS * GROUP, SIZE, generator=generator)
    return query, torch.randn(length, 2, KEY_HEADS, SIZE, generator=generator)


def check_against_loops(query, new, outputs, blocks, config, positions):
    queries, (keys, values) = query.double().unflatten(1, (KEY_HEADS, GROUP)).numpy(), new.double().unbind(1)
    for position in positions:
        for head in range(KEY_HEADS):
            own = queries[position, head], keys[: position + 1, head].numpy()
            assert blocks[position][head] == slow_blocks(*own, config)
            wanted = slow_attention(*own, values[:, head].numpy(), blocks[position][head], config.block_size)
            assert error(outputs[position, head], wanted) < 1e-4


@pytest.mark.parametrize("target", ["tuned", "fixed"])
@pytest.mark.parametrize("chunk", [1, 5, 37, 150])
def test_at_any_chunk_size_it_picks_and_attends_as_plain_loops_do(chunk, target):
    query, new = inputs(150)
    outputs, blocks = in_chunks(query, new, chunk, SMALL, TARGETS[target])
    assert len(blocks[-1][0]) == 6
    check_against_loops(query, new, outputs, blocks, SMALL, range(0, 150, 1 + (chunk > 1)))


@pytest.mark.slow
def test_the_makers_defaults_keep_96_blocks_after_8192_positions():
    query, new = inputs(8400)
    outputs, blocks = in_chunks(query, new, 250, SparseConfig(), TARGETS["tuned"])
    assert [len(blocks[position][0]) for position in (8191, 8192)] == [128, 96]
    check_against_loops(query, new, outputs, blocks, SparseConfig(), (8191, 8192, 8255, 8256, 8399))


def test_a_far_key_that_outweighs_all_the_near_ones_does_not_overflow():
    query, new = inputs(120)
    new[30, 0] = 15 * query[-1, ::GROUP]
    outputs, blocks = in_chunks(query, new, 40, SMALL, TARGETS["tuned"])
    assert 30 // 8 in blocks[-1][0]
    assert error(outputs[-1, :, 0], new[30, 1].numpy()) < 1e-4


def sparse_llm(tiny, target, config, seats=1, longest=16):
    return TorchDecoder(GgufFile(tiny), target, seats, 64, longest, Features(sparse=config))


@every_target
def test_keeping_every_block_is_dense_attention(tiny, target, caplog):
    dense = script(sparse_llm(tiny, TARGETS["tuned"], None))
    assert error(script(sparse_llm(tiny, target, FEW.model_copy(update={"topk": 16}))), dense) < 1e-5
    assert error(script(sparse_llm(tiny, target, FEW)), dense) > 1e-3
    assert not caplog.text


@every_target
def test_a_batch_gives_what_single_tokens_give_alone(tiny, target):
    batched, alone = sparse_llm(tiny, target, FEW, seats=3), sparse_llm(tiny, TARGETS["tuned"], FEW, seats=3, longest=1)
    for lengths in ((9, 40, 27), (1, 1, 1), (12, 10, 0), (1, 1, 1)):
        feeds = [Feed(seat, range(seat, seat + count)) for seat, count in enumerate(lengths) if count]
        wanted = [alone.step([feed])[0].logits for feed in feeds]
        assert error([each.logits for each in batched.step(feeds)], wanted) < 1e-4


def test_after_an_eviction_blocks_are_picked_by_the_moved_keys(tiny):
    """With one layer, the moved keys are those of a seat that never held the evicted tokens."""
    file = GgufFile(tiny)
    file.meta["qwen3.block_count"] = 1
    file.tensors = {name: info for name, info in file.tensors.items() if not name.startswith("blk.1.")}
    decoder = TorchDecoder(file, TARGETS["tuned"], 2, 64, 16, Features(sparse=FEW))
    decoder.step([Feed(0, range(60)), Feed(1, [*range(4), *range(13, 60)])])
    decoder.forget(0, 4, 9)
    for token in range(5):
        evicted, fresh = decoder.step([Feed(0, [token], hidden=True), Feed(1, [token], hidden=True)])
        assert error(evicted.hidden, fresh.hidden) < 1e-4


def test_the_setting_turns_it_on_for_the_torch_backend_alone(tiny):
    def is_sparse(**settings):
        decoder, _ = TorchBackend(Settings(**settings)).llm(GgufFile(tiny), Placement())
        return isinstance(decoder._attention, SparseAttention)

    assert is_sparse(context=8200, sparse_attention=True)
    assert not is_sparse(context=8200)
    with pytest.raises(OmniError, match="sparse_attention needs --backend torch"):
        check_llm(GgufFile(tiny), Settings(sparse_attention=True), "cpu")
