"""From a clip to a prompt cache. It runs on the CPU and on torch, whichever backend then speaks with it."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from omni_pipeline.events import INPUT_RATE, Floats
from omni_pipeline.llm.sampling import finite, random_stream
from omni_pipeline.minicpm.bundle import Bundle
from omni_pipeline.minicpm.token2wav import LOOK_AHEAD, SILENCE_CODE
from omni_pipeline.minicpm.voice_file import voice_shapes, write_voice
from omni_pipeline.runtime.placement import Placement
from omni_pipeline.voices.features import flow_mel
from omni_pipeline.voices.models import speaker_vector, speech_codes

# Each second of a clip adds 35 MB to the file, and to what every window of speech attends to.
LONGEST_CLIP_S = 15
SHORTEST_CLIP_S = 1
_SILENCE = 1e-3  # a peak 60 dB under full scale


def clip_problem(samples: Floats) -> str | None:
    seconds = len(samples) / INPUT_RATE
    if not SHORTEST_CLIP_S <= seconds <= LONGEST_CLIP_S:
        return f"it lasts {seconds:.2f} s, and a voice takes {SHORTEST_CLIP_S} to {LONGEST_CLIP_S} s"
    return "it is silent" if np.abs(samples).max() < _SILENCE else None


def make_voice(path: Path, bundle: Bundle, models: Path, clip: tuple[Floats, Floats], steps: int, threads: int) -> None:
    """Write a voice file at `path`. `clip` is the same sound at 16 and at 24 kHz."""
    from omni_pipeline.backends.builtin.flow import prompt_state
    from omni_pipeline.backends.builtin.layers import Target, bind

    at_16_khz, at_24_khz = clip
    (speaker_size,) = voice_shapes(bundle, steps).spk_cb
    codes = speech_codes(models, at_16_khz, threads)
    speaker = speaker_vector(models, at_16_khz, threads, speaker_size)
    mel = flow_mel(at_24_khz, 2 * len(codes))
    noise = random_stream(0, "voice").standard_normal(mel.shape, np.float32)
    target = Target(bind(Placement("cpu", threads)))
    window = codes + [SILENCE_CODE] * LOOK_AHEAD
    voice = prompt_state(bundle, target, steps, window, speaker, mel, noise)
    for values in voice:
        finite(values, "the new voice")
    write_voice(path, bundle, steps, voice)
