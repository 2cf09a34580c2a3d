"""Sparse against dense attention: one layer's time at MiniCPM4.1's head shapes, or SmolLM2's perplexity.

The keys and queries are random, so neighbouring queries pick unrelated blocks, which is the slowest case.
"""

from __future__ import annotations

import argparse
import statistics
import time
from functools import partial

import torch
from harness import Figures, interleave, median_of, ratio_of
from llm_quant import LONG_PROSE, perplexity
from smollm import fetch_smollm

from omni_pipeline.backends.builtin.layers import Target
from omni_pipeline.backends.torch.attention import Attention
from omni_pipeline.backends.torch.cache import Cache, Rows
from omni_pipeline.backends.torch.decoder import Features, TorchDecoder
from omni_pipeline.backends.torch.dimensions import Dimensions, Waves
from omni_pipeline.backends.torch.hf_tokenizer import HfTokenizer
from omni_pipeline.backends.torch.sparse.attention import SparseAttention
from omni_pipeline.weights.hf_config import SparseConfig
from omni_pipeline.weights.hf_folder import HfFolder

_LAYER = Dimensions("minicpm", 1, 4096, heads=32, kv_heads=2, head_size=128, context=0, waves=Waves(1), eps=0)
_CHUNK = 256  # the default `micro_batch`
_SAMPLED_CHUNKS = 8
_SCORED, _CONTEXT = 384, 4096
# SmolLM2's context ends where the defaults begin to act, so these keep fewer blocks of a shorter text.
_SMALLER = {
    "half kept, as at 12K": SparseConfig(topk=21, window_size=704, dense_len=2048),
    "a fifth kept, as at 32K": SparseConfig(topk=8, window_size=256, dense_len=1024),
}


def pass_ms(attention: Attention, end: int, length: int) -> float:
    """What a pass works out once for all its layers, such as the dense mask, is left out."""
    dtype = attention.cache.layers.dtype
    query = torch.randn(1, length, _LAYER.heads, _LAYER.head_size, dtype=dtype)
    new = torch.randn(1, length, 2, _LAYER.kv_heads, _LAYER.head_size, dtype=dtype)
    rows = Rows(torch.tensor([0]), torch.tensor([end - length]), torch.tensor([length]), span=end, only_seat=0)
    attend = attention.for_pass(rows, attention.cache.access(rows, length))
    began = time.perf_counter()
    attend(0, query, new)
    return 1000 * (time.perf_counter() - began)


def measure(attention: Attention) -> Figures:
    positions = attention.cache.capacity
    step = positions // _SAMPLED_CHUNKS
    sampled = [pass_ms(attention, end, _CHUNK) for end in range((step + _CHUNK) // 2, positions, step)]
    return {
        "A token": statistics.median(pass_ms(attention, positions, 1) for _ in range(15)),
        f"The prompt's last {_CHUNK} positions": pass_ms(attention, positions, _CHUNK),
        f"The whole prompt, from {_SAMPLED_CHUNKS} evenly spaced chunks": statistics.mean(sampled) * positions / _CHUNK,
    }


def compare_speed(target: Target, positions: int, rounds: int) -> None:
    cache, group = Cache(_LAYER, target, 1, positions, spare=_CHUNK), _LAYER.heads // _LAYER.kv_heads
    cache.layers.normal_()
    sparse = SparseAttention(cache, target, group, SparseConfig())
    sparse.keys_moved(0)
    ways = {"dense": Attention(cache, target, group), "sparse": sparse}
    runs = interleave({name: partial(measure, attention) for name, attention in ways.items()}, rounds)
    print("| | Dense, ms | Sparse, ms | Ratio (range) |\n|---|--:|--:|--:|")
    for row in runs["dense"][0]:
        times = " | ".join(f"{median_of(row, results):,.1f}" for results in runs.values())
        print(f"| {row} | {times} | {ratio_of(row, runs['sparse'], runs['dense'])} |")


def compare_perplexity(target: Target) -> None:
    folder = HfFolder(fetch_smollm("135M")[0]["llm"].parent)
    tokens = HfTokenizer(folder).tokenize(LONG_PROSE)[:_CONTEXT]
    for name, config in ({"dense": None} | _SMALLER).items():
        decoder = TorchDecoder(folder, target, 1, _CONTEXT, _CHUNK, Features(sparse=config))
        print(f"{name}: {perplexity(decoder, tokens, _SCORED):.2f} on the last {_SCORED} of {len(tokens)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--positions", type=int, default=32768)
    parser.add_argument("--precision", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--perplexity", action="store_true", help="measure this instead")
    args = parser.parse_args()
    torch.manual_seed(0)
    target = Target(torch.device("cpu"), getattr(torch, args.precision))
    if args.perplexity:
        compare_perplexity(target)
    else:
        compare_speed(target, args.positions, args.rounds)


if __name__ == "__main__":
    main()
