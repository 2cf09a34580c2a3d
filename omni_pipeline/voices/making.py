"""From a clip to a prompt cache. It runs on the CPU and on torch, whichever backend then speaks with it."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import soxr

from omni_pipeline.errors import OmniError
from omni_pipeline.events import INPUT_RATE, Floats
from omni_pipeline.llm.sampling import finite, random_stream
from omni_pipeline.media.framing import check_sound
from omni_pipeline.media.recording import read_voice
from omni_pipeline.media.source import Source
from omni_pipeline.minicpm.bundle import Bundle
from omni_pipeline.minicpm.token2wav import LOOK_AHEAD, OUTPUT_RATE, SILENCE_CODE, WINDOW_CODES, mel_frames
from omni_pipeline.minicpm.voice_file import Voice, voice_shapes, write_voice
from omni_pipeline.runtime.placement import Placement
from omni_pipeline.voices.features import flow_mel
from omni_pipeline.voices.models import MODELS_NEEDED, find_models, speaker_vector, speech_codes
from omni_pipeline.voices.prompt_bundle import PromptBundle, read_prompt_bundle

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
    write_voice(path, bundle, steps, run_flow(bundle, analyse_clip(bundle, models, clip, threads), steps, threads))


def make_blank_voice(path: Path, bundle: Bundle, steps: int, threads: int) -> None:
    """A second of nothing. It lets an engine start at any number of steps, for chats that bring their own voices."""
    speaker = np.ones(_speaker_size(bundle), np.float32)
    mel = flow_mel(np.zeros(OUTPUT_RATE, np.float32), mel_frames(WINDOW_CODES, final=False))
    prompt = PromptBundle([SILENCE_CODE] * WINDOW_CODES, speaker, mel)
    write_voice(path, bundle, steps, run_flow(bundle, prompt, steps, threads))


def read_source(source: Floats | Path, bundle: Bundle, models: Path | None, threads: int) -> PromptBundle:
    """From a clip's samples, a clip's file, or a prompt bundle's folder. `models` is the `voice_models` setting."""
    if isinstance(source, Path) and source.is_dir():
        return read_prompt_bundle(source, _speaker_size(bundle))
    if isinstance(source, Path):
        file = Source(source)
        clip = read_voice(file), read_voice(file, OUTPUT_RATE)
    else:
        samples = check_sound(source, "a voice's clip").astype(np.float32)
        clip = samples, soxr.resample(samples, INPUT_RATE, OUTPUT_RATE)
    if problem := clip_problem(clip[0]):
        raise OmniError(f"{source if isinstance(source, Path) else 'the clip'}: {problem}")
    folder = find_models(bundle, models)
    if folder is None:
        raise OmniError(f"making a voice {MODELS_NEEDED}")
    return analyse_clip(bundle, folder, clip, threads)


def analyse_clip(bundle: Bundle, models: Path, clip: tuple[Floats, Floats], threads: int) -> PromptBundle:
    at_16_khz, at_24_khz = clip
    codes = speech_codes(models, at_16_khz, threads)
    speaker = speaker_vector(models, at_16_khz, threads, _speaker_size(bundle))
    return PromptBundle(codes + [SILENCE_CODE] * LOOK_AHEAD, speaker, flow_mel(at_24_khz, 2 * len(codes)))


def run_flow(bundle: Bundle, prompt: PromptBundle, steps: int, threads: int) -> Voice[Floats]:
    from omni_pipeline.backends.builtin.flow import prompt_state
    from omni_pipeline.backends.builtin.layers import Target, bind

    noise = random_stream(0, "voice").standard_normal(prompt.mel.shape, np.float32)
    target = Target(bind(Placement("cpu", threads)))
    voice = prompt_state(bundle, target, steps, prompt.codes, prompt.speaker, prompt.mel, noise)
    for values in voice:
        finite(values, "the new voice")
    return voice


def _speaker_size(bundle: Bundle) -> int:
    (size,) = voice_shapes(bundle, steps=1).spk_cb
    return size
