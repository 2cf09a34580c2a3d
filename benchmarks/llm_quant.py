"""An LLM as F16, int8 and int4: speed and memory from interleaved runs, or the change in perplexity.

Each run is a process of its own that opens the engine and answers one prompt.
"""

from __future__ import annotations

import argparse
import math
import multiprocessing
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import psutil
from harness import Figures, interleave, median_of, ratio_of
from smollm import write_smollm

from omni_pipeline import Finished, Message, Settings, Text, open_engine
from omni_pipeline.backends import own_backend
from omni_pipeline.llm.decoder import Decoder, Feed
from omni_pipeline.recipes import find_model
from omni_pipeline.recipes.recipe import llm_to_load
from omni_pipeline.weights.cache import derived
from omni_pipeline.weights.gguf_file import GgufFile
from omni_pipeline.weights.model_file import ModelFile

VARIANTS = {"F16": None, "int8": "int8", "int4": "int4"}
PROSE = " ".join(topics["objects"].split() + topics["execmodel"].split())  # of Python's own manual
LONG_PROSE = " ".join([PROSE, *topics["types"].split()])
PROMPT = f"{PROSE[:300]}\n\nExplain this at length."
REPLY_TOKENS = 48


def answer(settings: Settings) -> Figures:
    """Milliseconds to the first token and for each later one, resident MB, and the prompt's tokens."""
    with open_engine(settings) as engine, engine.chat() as chat:
        chat.ask([Message("user", PROMPT)], max_tokens=REPLY_TOKENS)
        chat.end()
        events = list(chat.events())
        resident_mb = psutil.Process().memory_info().rss / 1e6
    times = [event.time_ms for event in events if isinstance(event, Text) and not event.final]
    (finished,) = (event for event in events if isinstance(event, Finished))
    each_ms = float(np.median(np.diff(times)))
    return {"first": times[0], "each": each_ms, "memory": resident_mb, "prompt": finished.prompt_tokens}


def answer_in_a_process(settings: Settings) -> Figures:
    with multiprocessing.get_context("spawn").Pool(1) as process:
        return process.apply(answer, [settings])


def compare_speed(variants: dict[str, Settings], rounds: int) -> None:
    runs = interleave({name: partial(answer_in_a_process, settings) for name, settings in variants.items()}, rounds)
    print(f"medians of {rounds} rounds; a prompt of {runs['F16'][0]['prompt']} tokens\n")
    print("| | First token, ms | Each token, ms | Tokens a second | Against F16 (range) | Resident, MB |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, results in runs.items():
        first, each, memory = (median_of(row, results) for row in ("first", "each", "memory"))
        against = ratio_of("each", runs["F16"], results)
        print(f"| {name} | {first:.0f} | {each:.1f} | {1000 / each:.1f} | {against} | {memory:.0f} |")


def perplexity(decoder: Decoder, tokens: list[int], scored: int) -> float:
    """Of the last `scored` tokens, each given all those before it. This closes the decoder."""
    loss, fed = 0.0, tokens[:-scored]
    for wanted in tokens[-scored:]:
        (output,) = decoder.step([Feed(0, fed)])
        logits = output.logits.astype(np.float64)
        loss += logits.max() + math.log(np.exp(logits - logits.max()).sum()) - logits[wanted]
        fed = [wanted]
    decoder.close()
    return math.exp(loss / scored)


def perplexity_on_prose(file: ModelFile, settings: Settings, count: int) -> float:
    backend = own_backend(settings.changed({"context": count}), "llm")
    decoder, tokenizer = backend.llm(file, find_model(settings).placements["llm"], tokens_only=True)
    tokens = tokenizer.tokenize(PROSE)[: count + 1]
    return perplexity(decoder, tokens, len(tokens) - 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-m", "--model", type=Path, help="an F16 GGUF (default: SmolLM2-360M-Instruct)")
    parser.add_argument("--backend", choices=["builtin", "torch"], default="builtin")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--perplexity", type=int, metavar="TOKENS", help="measure this instead, on so many tokens")
    args = parser.parse_args()
    converter = Path(__file__).with_name("smollm.py")
    model = args.model or derived(converter, "smollm.gguf", 1, lambda path: write_smollm(path, "360M"))
    base = Settings(model=model, backend=args.backend, device=args.device, context=1024, speech=False, vision=False)
    variants = {name: base.changed({"llm_quant": quant, "sampling.temperature": 0}) for name, quant in VARIANTS.items()}
    placement = find_model(base).placements["llm"]
    files = {name: llm_to_load(GgufFile(model), settings, placement) for name, settings in variants.items()}
    if args.backend == "builtin":  # the torch backend rounds as it loads, and has no smaller file
        print(", ".join(f"{name} {file.nbytes / 1e6:.0f} MB" for name, file in files.items()))
    if args.perplexity:
        found = {name: perplexity_on_prose(file, variants[name], args.perplexity) for name, file in files.items()}
        for name, value in found.items():
            print(f"{name}: perplexity {value:.2f} ({value / found['F16'] - 1:+.1%})")
    else:
        compare_speed(variants, args.rounds)


if __name__ == "__main__":
    main()
