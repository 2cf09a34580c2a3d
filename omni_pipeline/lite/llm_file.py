"""A Llama checkpoint, or the Llama inside SmolVLM's, as a GGUF file. It is converted once, into the cache."""

from __future__ import annotations

import logging
from functools import partial
from pathlib import Path
from typing import Any

import gguf
from safetensors import safe_open

from omni_pipeline.lite.models import Models, read_json, reading
from omni_pipeline.weights.cache import derived
from omni_pipeline.weights.gguf_file import GgufFile, write_gguf

_FORMAT_VERSION = 1
# Decoding is bound by memory traffic, which this halves against F16.
_QUANTISATION = gguf.GGMLQuantizationType.Q8_0
_VISION_PARTS = ("model.vision_model.", "model.connector.")

_log = logging.getLogger(__name__)


def loadable_llm(models: Models, role: str = "llm") -> GgufFile:
    """`role` is "llm" or "vlm"."""
    files = {f"llm{part}": models[f"{role}{part}"] for part in ("", "_config", "_tokens")}
    return GgufFile(derived(files["llm"], "llm.gguf", _FORMAT_VERSION, partial(write_llm, files)), files["llm"])


def write_llm(
    models: Models, path: Path, kind: gguf.GGMLQuantizationType = _QUANTISATION, template: str | None = None
) -> None:
    _log.info("converting the language model; this happens once")
    whole_config = read_json(models["llm_config"])
    config = whole_config.get("text_config", whole_config)
    writer = gguf.GGUFWriter(path, "llama")
    heads = {"attn_q": config["num_attention_heads"], "attn_k": config["num_key_value_heads"]}
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["attn_q"])
    writer.add_head_count_kv(heads["attn_k"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    _add_tokenizer(writer, read_json(models["llm_tokens"]))
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    if template:
        writer.add_chat_template(template)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    with reading(models["llm"]), safe_open(models["llm"], "pt") as file:
        for key in file.keys():  # noqa: SIM118 - it is not a mapping
            if key.startswith(_VISION_PARTS):
                continue
            name = str(names.get_name(key.replace("text_model.", ""), (".weight",)))
            values = file.get_tensor(key).float().numpy()
            if count := heads.get(name.split(".")[-2]):  # llama.cpp's RoPE turns neighbours, not halves
                values = values.reshape(count, 2, -1, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
            if values.ndim == 1:
                writer.add_tensor(name, values)
            else:
                writer.add_tensor(name, gguf.quantize(values, kind), raw_dtype=kind)
    write_gguf(writer)


def _add_tokenizer(writer: gguf.GGUFWriter, tokenizer: dict[str, Any]) -> None:
    special = {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    vocabulary = tokenizer["model"]["vocab"] | special
    tokens = sorted(vocabulary, key=vocabulary.get)
    kinds = [gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens]
    merges = [pair if isinstance(pair, str) else " ".join(pair) for pair in tokenizer["model"]["merges"]]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([int(kind) for kind in kinds])
    writer.add_token_merges(merges)
