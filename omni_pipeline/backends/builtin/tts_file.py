"""The TTS as a plain Llama over speech codes. Stock llama.cpp refuses the official file's extra tensors."""

from __future__ import annotations

from functools import partial
from pathlib import Path

import gguf
import numpy as np

from omni_pipeline.settings import Settings
from omni_pipeline.weights.cache import derived
from omni_pipeline.weights.gguf_file import GgufFile, write_gguf

_FORMAT_VERSION = 1


def loadable_tts(official: GgufFile) -> GgufFile:
    return GgufFile(derived(official.path, "tts.gguf", _FORMAT_VERSION, partial(_write, official)), official.path)


def tts_settings(settings: Settings) -> Settings:
    """The settings as a decoder is to read them when it runs the TTS."""
    return settings.changed({"context": 0, "gpu_layers": settings.tts_gpu_layers, "kv_cache": "f16"})


def _write(official: GgufFile, path: Path) -> None:
    writer = gguf.GGUFWriter(path, "llama")
    for key, value in official.meta.items():
        if key.startswith("llama.") and key != "llama.vocab_size":
            kind = gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, gguf.GGUFValueType.UINT32 if type(value) is int else kind)
    codes = official.floats("emb_code.0.weight")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(len(codes))
    writer.add_tensor("token_embd.weight", codes)
    writer.add_tensor("output.weight", np.ascontiguousarray(official.floats("head_code.0.weight").T))
    for name, info in official.tensors.items():
        if name.startswith(("blk.", "output_norm.")):
            writer.add_tensor(name, official.raw(name), raw_dtype=info.kind)
    write_gguf(writer)
