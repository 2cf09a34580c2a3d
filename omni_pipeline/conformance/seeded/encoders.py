"""The audio and vision files, named and typed as in the official release."""

from __future__ import annotations

import math

import numpy as np

from omni_pipeline.conformance.seeded.seeded_file import F16, F32, SeededFile, Stack
from omni_pipeline.minicpm.bundle import MEL_BINS
from omni_pipeline.minicpm.mel import whisper_filters

FFT_BINS = 201
GRID = 70
PATCH = 14
QUERIES = 64
# Query and key gain: attention scores get a spread near 2, so that what is attended to matters.
SHARP = 1.4


def audio_file(dims: Stack, llm_width: int) -> SeededFile:
    """The Whisper encoder and its projector."""
    file = SeededFile("whisper", "audio")
    file.meta.add_file_type(1)
    file.meta.add_description("audio encoder for MiniCPM-omni")
    file.meta.add_uint32("encoder_attention_heads", dims.heads)
    file.meta.add_uint32("encoder_ffn_dim", dims.ffn)
    file.meta.add_uint32("encoder_layers", dims.layers)
    file.meta.add_uint32("num_hidden_layers", dims.layers)
    file.meta.add_uint32("d_model", dims.width)
    file.meta.add_uint32("audio_pool_step", 5)
    file.meta.add_uint32("use_f16", 1)
    file.meta.add_uint32("n_mel", MEL_BINS)
    file.meta.add_uint32("n_fft", FFT_BINS)
    file.meta.add_array("filters", whisper_filters().ravel().tolist())

    width = dims.width
    for name, inputs, gain in (("encoder.conv1", MEL_BINS, 3.0), ("encoder.conv2", width, 2.0)):
        file.add(f"{name}.bias", (width, 1), F32, 0.3)
        file.add(f"{name}.weight", (width, inputs, 3), F16, gain / math.sqrt(3 * inputs))
    file.add("encoder.positional_embedding", (1500, width), F32, 0.7)
    for layer in range(dims.layers):
        block = f"encoder.blocks.{layer}"
        file.layer_norm(f"{block}.attn_ln", width)
        file.linear(f"{block}.attn.query", width, width, SHARP)
        file.matrix(f"{block}.attn.key", width, width, SHARP)
        file.linear(f"{block}.attn.value", width, width)
        file.linear(f"{block}.attn.out", width, width, dims.branch_gain)
        file.layer_norm(f"{block}.mlp_ln", width)
        file.linear(f"{block}.mlp.0", dims.ffn, width)
        file.linear(f"{block}.mlp.2", width, dims.ffn, dims.branch_gain)
    file.layer_norm("encoder.ln_post", width)
    file.linear("audio_projector.linear1", llm_width, width)
    file.linear("audio_projector.linear2", llm_width, llm_width, 1.4)
    return file


def _add_key_positions(file: SeededFile, name: str, width: int) -> None:
    """Row 70*y + x holds sin(x*w), cos(x*w), sin(y*w), cos(y*w) over the frequencies w."""
    file.add(name, (GRID * GRID, width), F32, 0.0)
    quarter = width // 4
    angles = np.arange(GRID)[:, None] * 10000.0 ** (-np.arange(quarter) / quarter)
    waves = np.concatenate([np.sin(angles), np.cos(angles)], axis=1)
    rows = np.arange(GRID * GRID).reshape(GRID, GRID)
    file.put(name, np.s_[rows, : 2 * quarter], waves[None, :])
    file.put(name, np.s_[rows, 2 * quarter :], waves[:, None])


def vision_file(dims: Stack, llm_width: int) -> SeededFile:
    """The SigLIP encoder and its resampler."""
    file = SeededFile("clip", "vision")
    meta = file.meta
    width = dims.width
    meta.add_bool("clip.has_text_encoder", False)
    meta.add_bool("clip.has_vision_encoder", True)
    meta.add_bool("clip.has_minicpmv_projector", True)
    meta.add_file_type(1)
    meta.add_description("image encoder for MiniCPM-V")
    meta.add_string("clip.projector_type", "resampler")
    meta.add_int32("clip.minicpmv_version", 100045)
    meta.add_uint32("clip.vision.image_size", 448)
    meta.add_uint32("clip.vision.patch_size", PATCH)
    meta.add_uint32("clip.vision.embedding_length", width)
    meta.add_uint32("clip.vision.feed_forward_length", dims.ffn)
    meta.add_uint32("clip.vision.projection_dim", 0)
    meta.add_uint32("clip.vision.attention.head_count", dims.heads)
    meta.add_float32("clip.vision.attention.layer_norm_epsilon", 1e-6)
    meta.add_uint32("clip.vision.block_count", dims.layers)
    meta.add_uint32("clip.minicpmv_query_num", QUERIES)
    meta.add_array("clip.vision.image_mean", [0.5] * 3)
    meta.add_array("clip.vision.image_std", [0.5] * 3)
    meta.add_bool("clip.use_gelu", True)

    file.add("resampler.query", (QUERIES, llm_width), F32, 0.5)
    _add_key_positions(file, "resampler.pos_embed_k", llm_width)
    file.matrix("resampler.proj", llm_width, llm_width)
    file.matrix("resampler.kv", llm_width, width)
    for part, gain in (("q", 2.0), ("k", SHARP), ("v", 1.0), ("out", 1.0)):
        file.linear(f"resampler.attn.{part}", llm_width, llm_width, gain)
    for part in ("q", "kv", "post"):
        file.layer_norm(f"resampler.ln_{part}", llm_width)

    file.add("v.patch_embd.weight", (width, 3, PATCH, PATCH), F16, 2 / math.sqrt(3 * PATCH * PATCH))
    file.add("v.patch_embd.bias", (width,), F32, 0.3)
    file.add("v.position_embd.weight", (GRID * GRID, width), F16, 0.7)
    for layer in range(dims.layers):
        block = f"v.blk.{layer}"
        for part, gain in (("q", SHARP), ("k", SHARP), ("v", 1.0), ("out", dims.branch_gain)):
            file.linear(f"{block}.attn_{part}", width, width, gain)
        file.layer_norm(f"{block}.ln1", width)
        # The official file has these two names the wrong way round: "down" is the one that widens.
        file.linear(f"{block}.ffn_down", dims.ffn, width)
        file.linear(f"{block}.ffn_up", width, dims.ffn, dims.branch_gain)
        file.layer_norm(f"{block}.ln2", width)
    file.layer_norm("v.post_ln", width)
    return file
