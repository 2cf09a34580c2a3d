"""Seeded inputs for each module's probe, shaped for the weights at hand, and the distance between two answers."""

from __future__ import annotations

import numpy as np

from omni_pipeline.conformance.probes import Arrays
from omni_pipeline.events import INPUT_RATE
from omni_pipeline.minicpm.bundle import END_CODE, MEL_BINS, Bundle
from omni_pipeline.minicpm.token2wav import FRAME_SAMPLES, HARMONICS, TAIL_FRAMES, WINDOW_CODES, mel_frames

_UNIT_ROWS = 79  # a second with a picture
_UNITS = 11  # NaN from an NPU's flash attention has been reported from 768 cached positions on


def trial(module: str, bundle: Bundle, seed: int) -> Arrays:
    rng = np.random.default_rng(seed)
    tokens, width = bundle.llm.expect("token_embd.weight", -1, -1)
    words = tokens // 2  # clear of the control tokens, which come last
    if module == "apm":
        time = np.arange(3 * INPUT_RATE) / INPUT_RATE
        sound = 0.2 * np.sin(2 * np.pi * (120 + 200 * time) * time) + rng.normal(0, 0.02, len(time))
        return {"pcm": (sound * 32767).astype(np.int16).reshape(3, -1), "keep": np.arange(3)}
    if module == "vpm":
        blocks = rng.integers(0, 256, (12, 16, 3), np.uint8)
        return {"image": blocks.repeat(40, 0).repeat(40, 1), "max_slices": np.array(1)}
    if module == "llm":
        steps = np.array([_UNIT_ROWS, 1] * _UNITS + [1, 1])
        return {
            "tokens": rng.integers(0, words, steps.sum()),
            "embeddings": np.empty((0, width), np.float32),
            "steps": steps,
            "drops": np.array([[len(steps) - 1, _UNIT_ROWS + 1, _UNIT_ROWS + 1]]),  # the context slides once
            "logit_ids": np.arange(tokens),
        }
    if module == "tts":
        return {
            "tokens": rng.integers(0, words, 8),
            "hidden": rng.standard_normal((8, width), np.float32),
            "lengths": np.array([4, 4]),
            "codes": rng.integers(0, END_CODE, (2, 25)),
        }
    arrays: Arrays = {}
    for window in range(3):
        frames = mel_frames(WINDOW_CODES, final=window == 2)
        if module == "flow":
            arrays[f"tokens_{window}"] = rng.integers(0, END_CODE, WINDOW_CODES)
            arrays[f"noise_{window}"] = rng.standard_normal((MEL_BINS, frames))
        else:
            arrays[f"mel_{window}"] = np.linspace(-2, -8, MEL_BINS)[:, None] + rng.normal(0, 0.5, (MEL_BINS, frames))
            samples = (frames + TAIL_FRAMES if window else frames) * FRAME_SAMPLES
            arrays[f"noise_{window}"] = rng.standard_normal((samples, HARMONICS))
    return arrays


def worst_error(got: Arrays, wanted: Arrays) -> tuple[float, str]:
    """The error of the worst row, relative to that row's norm, and the array that has it."""

    def error(name: str) -> float:
        if got[name].shape != wanted[name].shape or not np.isfinite([got[name], wanted[name]]).all():
            return np.inf
        exact = wanted[name].astype(np.float64)
        return float(np.max(np.linalg.norm(got[name] - exact, axis=-1) / np.linalg.norm(exact, axis=-1).clip(1e-12)))

    return max((error(name), name) for name, values in wanted.items() if values.dtype.kind == "f")
