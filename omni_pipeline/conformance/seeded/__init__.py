"""Bundles in the official layout with seeded weights. They follow a script, and their speech is noise."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from omni_pipeline.conformance.seeded import decoders, encoders, script
from omni_pipeline.conformance.seeded.seeded_file import SeededFile, Stack
from omni_pipeline.conformance.seeded.token2wav import Token2WavSize, token2wav_files
from omni_pipeline.conformance.seeded.tokenizer import OFFICIAL_SIZE, SeededTokenizer
from omni_pipeline.minicpm.bundle import FILES, LLM_FILE


@dataclass(frozen=True)
class BundleSize:
    tokens: int
    llm: Stack
    audio: Stack
    vision: Stack
    tts: Stack
    token2wav: Token2WavSize


_FULL = BundleSize(
    tokens=OFFICIAL_SIZE,
    llm=Stack(layers=36, width=4096, ffn=12288, heads=32, kv_heads=8),
    audio=Stack(layers=24, width=1024, ffn=4096, heads=16, kv_heads=16),
    vision=Stack(layers=27, width=1152, ffn=4304, heads=16, kv_heads=16),
    tts=Stack(layers=20, width=768, ffn=3072, heads=12, kv_heads=12),
    token2wav=Token2WavSize(width=512, token_layers=6, frame_layers=4, blocks=16, steps=5, prompt_frames=302),
)
SIZES = {
    "full": _FULL,
    "bench": replace(_FULL, llm=replace(_FULL.llm, layers=2)),
    "tiny": BundleSize(
        tokens=512,
        llm=Stack(layers=2, width=512, ffn=256, heads=4, kv_heads=2),
        audio=Stack(layers=2, width=128, ffn=256, heads=2, kv_heads=2),
        vision=Stack(layers=1, width=72, ffn=128, heads=1, kv_heads=1),
        tts=Stack(layers=2, width=128, ffn=256, heads=2, kv_heads=2),
        token2wav=Token2WavSize(width=64, token_layers=1, frame_layers=1, blocks=2, steps=2, prompt_frames=120),
    ),
}


def bundle_files(size: BundleSize, seed: int) -> Iterator[tuple[str, SeededFile]]:
    """Each file's path within the bundle, and how to draw it."""
    tokenizer = SeededTokenizer(size.tokens, script.WORDS)

    llm = decoders.llm_file(size.llm, tokenizer)
    script.script_llm(llm, size.llm, tokenizer.ids)
    yield LLM_FILE, llm

    audio = encoders.audio_file(size.audio, size.llm.width)
    script.script_audio(audio, size.audio)
    yield FILES["audio"], audio

    vision = encoders.vision_file(size.vision, size.llm.width)
    script.script_vision(vision)
    yield FILES["vision"], vision

    tts = decoders.tts_file(size.tts, size.llm.width, tokenizer)
    script.script_tts(tts, size.tts)
    yield FILES["tts"], tts
    yield FILES["projector"], decoders.projector_file(tts, seed)

    yield from token2wav_files(size.token2wav)
