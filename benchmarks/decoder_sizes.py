"""The LLM alone at the 8B model's width: 16 bits, int8 and int4 on both backends, and on two ranks.

The weights are seeded, with fewer layers and a head that is smaller in proportion. Each way stays loaded in a process
of its own, and they take turns.
"""

from __future__ import annotations

import argparse
import importlib
import multiprocessing
import statistics
import time
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import psutil
from harness import Figures, interleave, median_of, ratio_of

from omni_pipeline import Settings
from omni_pipeline.backends import own_backend
from omni_pipeline.backends.placing import place
from omni_pipeline.conformance.seeded import SIZES
from omni_pipeline.conformance.seeded.decoders import llm_file
from omni_pipeline.conformance.seeded.tokenizer import SeededTokenizer
from omni_pipeline.llm.decoder import Decoder, Feed
from omni_pipeline.recipes.recipe import llm_to_load
from omni_pipeline.runtime.pipeline import return_freed_memory
from omni_pipeline.weights.cache import derived
from omni_pipeline.weights.gguf_file import GgufFile

_TORCH = {"backend": "torch"}
# Each is compared with the first of its backend.
WAYS: dict[str, dict[str, Any]] = {
    "builtin F16": {},
    "builtin int8": {"llm_quant": "int8"},
    "builtin int4": {"llm_quant": "int4"},
    "torch bfloat16": _TORCH | {"precision": "bfloat16"},
    "torch float32": _TORCH | {"precision": "float32"},
    "torch int8": _TORCH | {"llm_quant": "int8"},
    "torch int4": _TORCH | {"llm_quant": "int4"},
    "torch bfloat16, 2 ranks": _TORCH | {"precision": "bfloat16", "tensor_parallel": 2},
}
_LIBRARIES = {"builtin": "llama_cpp", "torch": "omni_pipeline.backends.torch.decoder"}
_PROMPT, _TOKENS = 79, 12  # a unit with a picture, and the tokens after it
_loaded: list[Decoder] = []  # in each way's process


def write_model(layers: int, path: Path) -> None:
    full = SIZES["full"]
    tokenizer = SeededTokenizer(full.tokens * layers // full.llm.layers, [])
    llm_file(replace(full.llm, layers=layers), tokenizer).write(path, seed=0)


def load(model: Path, settings: Settings) -> float:
    """The MB that loading and a first pass add to this process, or to the largest rank, which has the same imports."""
    importlib.import_module(_LIBRARIES[settings.backend])
    placement = place(settings, ["llm"])["llm"]
    file = llm_to_load(GgufFile(model), settings, placement)
    process = psutil.Process()
    before = process.memory_info().rss
    decoder, _ = own_backend(settings, "llm").llm(file, placement, tokens_only=True)
    _loaded.append(decoder)
    decoder.step([Feed(0, [0])])
    return_freed_memory()
    ranks = [rank.memory_info().rss for rank in process.children()]
    return (max(ranks, default=process.memory_info().rss) - before) / 1e6


def run() -> Figures:
    (decoder,) = _loaded
    decoder.clear(0)
    times = []
    for positions in (list(range(_PROMPT)), *([token] for token in range(_TOKENS))):
        began = time.perf_counter()
        decoder.step([Feed(0, positions)])
        times.append(1000 * (time.perf_counter() - began))
    return {"prompt": times[0], "token": statistics.median(times[1:])}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=3, help="of the 8B model's 36")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", nargs="+", choices=WAYS, default=list(WAYS), metavar="WAY", help=", ".join(WAYS))
    args = parser.parse_args()
    model = derived(Path(__file__), f"{args.layers}-layers.gguf", 1, partial(write_model, args.layers))
    with ExitStack() as stack:
        processes = {name: stack.enter_context(multiprocessing.get_context("spawn").Pool(1)) for name in args.only}
        memory = {
            name: process.apply(load, [model, Settings(device=args.device, context=128, **WAYS[name])])
            for name, process in processes.items()
        }
        runs = interleave({name: partial(process.apply, run) for name, process in processes.items()}, args.rounds)

    print(f"| | {_PROMPT} positions, ms | Each token, ms | Times as fast (range) | Resident, MB | Share |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, results in runs.items():
        base = next(each for each in runs if each.split()[0] == name.split()[0])
        times = f"{median_of('prompt', results):.0f} | {median_of('token', results):.1f}"
        sizes = f"{memory[name]:.0f} | {memory[name] / memory[base]:.2f}"
        print(f"| {name} | {times} | {ratio_of('token', runs[base], results)} | {sizes} |")


if __name__ == "__main__":
    main()
