"""The least time that a stage can take here: its arithmetic at the best rate measured, or reading its weights."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from typing import NamedTuple

import torch

from omni_pipeline.backends.builtin.layers import Linear, Target
from omni_pipeline.minicpm.bundle import Bundle
from omni_pipeline.weights.gguf_file import GgufFile

# One window at the real dimensions and five steps, by the makers' own formulas: encoder 2.9, DiT 83.1, vocoder 35.5.
_TOKEN2WAV_FLOP = 121.5e9
_SOUND_ROWS = 50
_PATCHES = 1032
_CODES = 25
_UNIT_POSITIONS = 14  # the last unit's two closing tokens, an opening token, ten of sound, and a guessed token
_PICTURE_POSITIONS = 66
_OUTPUT_ROWS = 2  # of a prefill: the last row, and the guessed one


class Machine(NamedTuple):
    flops: float  # a second, in float32
    bandwidth: float  # bytes a second


def _best_s(work: Callable[[], object]) -> float:
    times = []
    for _ in range(8):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def measure_machine(threads: int) -> Machine:
    torch.set_num_threads(threads)
    square = torch.rand(2048, 2048).half().float()  # so that the quickest product takes it
    large = torch.ones(1 << 28)
    packed = Linear(Target(torch.device("cpu")), square)
    product_s = min(_best_s(lambda: square @ square), _best_s(lambda: packed(square)))
    return Machine(2 * 2048**3 / product_s, large.nbytes / _best_s(large.sum))


def _size(file: GgufFile, *prefixes: str) -> tuple[int, int]:
    """The values and the bytes of the tensors whose names begin so."""
    tensors = [info for name, info in file.tensors.items() if name.startswith(prefixes)]
    return sum(math.prod(info.shape) for info in tensors), sum(info.nbytes for info in tensors)


def least_ms(bundle: Bundle, machine: Machine, positions: float, *, pictures: bool) -> dict[str, tuple[float, str]]:
    """Each stage's limit and its kind, for a second of speech that adds `positions` to the LLM's context."""
    prefilled = _UNIT_POSITIONS + _PICTURE_POSITIONS if pictures else _UNIT_POSITIONS
    tokens = positions - prefilled
    encode = 2.0 * _SOUND_ROWS * _size(bundle["audio"], "encoder.blocks.")[0]
    if pictures:
        vision = bundle["vision"]
        attention = 4 * _PATCHES**2 * vision.key("clip.vision.embedding_length") * vision.count("v.blk.")
        encode += 2 * _PATCHES * _size(vision, "v.blk.")[0] + attention
    llm, llm_bytes = _size(bundle.llm, "blk.")
    _, head_bytes = _size(bundle.llm, "output.")
    # llama.cpp runs the last layer's feed-forward only for the rows whose output is asked for.
    last_forward, _ = _size(bundle.llm, f"blk.{bundle.llm.count('blk.') - 1}.ffn_")
    prefill = 2 * (llm - last_forward) * prefilled + 2 * last_forward * _OUTPUT_ROWS
    tts, tts_bytes = _size(bundle["tts"], "blk.", "head_code.")
    work = {
        "Encode": (encode, 0.0),
        "Prefill": (prefill, llm_bytes + head_bytes),
        "Decode": (2 * llm * tokens, tokens * (llm_bytes + head_bytes)),
        "TTS": (2 * tts * _CODES, _CODES * tts_bytes),
        "Token2Wav": (_TOKEN2WAV_FLOP, 0.0),
    }
    return {
        stage: max((1000 * flop / machine.flops, "FLOP"), (1000 * read / machine.bandwidth, "bandwidth"))
        for stage, (flop, read) in work.items()
    }
