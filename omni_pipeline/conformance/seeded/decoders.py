"""The LLM, TTS and projector files, named and typed as in the official release."""

from __future__ import annotations

import gguf

from omni_pipeline.conformance.seeded.encoders import SHARP
from omni_pipeline.conformance.seeded.seeded_file import F16, F32, FloatType, SeededFile, Stack
from omni_pipeline.conformance.seeded.tokenizer import SeededTokenizer
from omni_pipeline.minicpm.bundle import END_CODE

LLM_HEAD = 128
TTS_TEXT_VOCAB = 152064
AUDIO_CODES = END_CODE + 1
# Small enough that the unit vector which the projector adds is a large part of a TTS input.
TTS_RMS = 0.05


def _describe(meta: gguf.GGUFWriter, name: str, dims: Stack, head: int, context: int, rope_base: float) -> None:
    meta.add_type("model")
    meta.add_name(name)
    meta.add_block_count(dims.layers)
    meta.add_context_length(context)
    meta.add_embedding_length(dims.width)
    meta.add_feed_forward_length(dims.ffn)
    meta.add_head_count(dims.heads)
    meta.add_head_count_kv(dims.kv_heads)
    meta.add_rope_freq_base(rope_base)
    meta.add_layer_norm_rms_eps(1e-6)
    meta.add_key_length(head)
    meta.add_value_length(head)
    meta.add_file_type(1)


def _add_blocks(file: SeededFile, dims: Stack, head: int, rms: float) -> None:
    width = dims.width
    branch = rms * dims.branch_gain
    for layer in range(dims.layers):
        block = f"blk.{layer}"
        file.rms_norm(f"{block}.attn_norm", width)
        file.matrix(f"{block}.attn_q", dims.heads * head, width, SHARP)
        file.matrix(f"{block}.attn_k", dims.kv_heads * head, width, SHARP)
        file.matrix(f"{block}.attn_v", dims.kv_heads * head, width)
        file.matrix(f"{block}.attn_output", width, dims.heads * head, branch)
        file.rms_norm(f"{block}.ffn_norm", width)
        file.matrix(f"{block}.ffn_gate", dims.ffn, width)
        file.matrix(f"{block}.ffn_up", dims.ffn, width)
        file.matrix(f"{block}.ffn_down", width, dims.ffn, branch)
    file.rms_norm("output_norm", width)


def llm_file(dims: Stack, tokenizer: SeededTokenizer) -> SeededFile:
    """The Qwen3 language model."""
    file = SeededFile("qwen3", "llm")
    _describe(file.meta, "Llm", dims, LLM_HEAD, context=40960, rope_base=1e6)
    file.meta.add_quantization_version(2)
    tokenizer.add_to(file.meta)

    file.add("token_embd.weight", (len(tokenizer.ids), dims.width), F16, 1.0)
    _add_blocks(file, dims, LLM_HEAD, 1.0)
    for layer in range(dims.layers):
        file.rms_norm(f"blk.{layer}.attn_q_norm", LLM_HEAD, SHARP)
        file.rms_norm(f"blk.{layer}.attn_k_norm", LLM_HEAD, SHARP)
    file.matrix("output", len(tokenizer.ids), dims.width)
    return file


def _add_projector(file: SeededFile, prefix: str, width: int, llm_width: int, dtype: FloatType) -> None:
    file.linear(f"{prefix}linear1", width, llm_width, dtype=dtype)
    file.linear(f"{prefix}linear2", width, width, dtype=dtype)


def tts_file(dims: Stack, llm_width: int, tokenizer: SeededTokenizer) -> SeededFile:
    """The TTS backbone, and the eleven tensors that stock llama.cpp does not know."""
    file = SeededFile("llama", "tts")
    vocab = len(tokenizer.ids)
    head = dims.width // dims.heads
    _describe(file.meta, "Tts", dims, head, context=4096, rope_base=1e4)
    file.meta.add_vocab_size(vocab)
    file.meta.add_rope_dimension_count(head)
    file.meta.add_quantization_version(2)
    tokenizer.add_to(file.meta)
    file.meta.add_add_space_prefix(False)

    file.add("emb_code.0.weight", (AUDIO_CODES, dims.width), F32, TTS_RMS)
    file.add("emb_text.weight", (TTS_TEXT_VOCAB, dims.width), F32, TTS_RMS)
    file.add("token_embd.weight", (vocab, dims.width), F16, 0.02)
    # These Q and K rows count as already permuted for llama.cpp's adjacent-pair RoPE.
    _add_blocks(file, dims, head, TTS_RMS)
    _add_projector(file, "projector_semantic.", dims.width, llm_width, F32)
    _add_projector(file, "projector_spk.", dims.width, llm_width, F16)
    # Weight norm folded in, and transposed against every other matrix: logits = hidden @ head.
    file.add("head_code.0.weight", (dims.width, AUDIO_CODES), F32, 0.06)
    return file


def projector_file(tts: SeededFile, seed: int) -> SeededFile:
    """A second copy of the TTS file's `projector_semantic`; F32 in spite of the file's name."""
    file = SeededFile("projector", "projector")
    width, llm_width = tts.tensors["projector_semantic.linear1.weight"].shape
    _add_projector(file, "", width, llm_width, F32)
    for name in file.tensors:
        file.put(name, ..., tts.tensors[f"projector_semantic.{name}"].build(seed, tts.stream))
    return file
