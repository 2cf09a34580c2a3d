"""The sizes of a Llama or a Qwen3, from a GGUF file's header."""

from __future__ import annotations

from dataclasses import dataclass

from omni_pipeline.errors import OmniError
from omni_pipeline.weights.gguf_file import GgufFile

_ARCHITECTURES = ("llama", "qwen3")
_LAYERS = ("attn_norm", "attn_q", "attn_k", "attn_v", "attn_output", "ffn_norm", "ffn_gate", "ffn_up", "ffn_down")
_HEAD_NORMS = ("attn_q_norm", "attn_k_norm")


@dataclass(frozen=True)
class Dimensions:
    architecture: str
    layers: int
    width: int
    heads: int
    kv_heads: int
    head_size: int
    context: int  # the one that it was trained for
    rope_base: float
    eps: float


def read_dimensions(file: GgufFile) -> Dimensions:
    """A file that asks for more than this transformer computes is refused: it would run, and talk nonsense."""
    architecture = file.key("general.architecture")
    if architecture not in _ARCHITECTURES:
        raise unsupported(file, f"the architecture {architecture}, only {' and '.join(_ARCHITECTURES)}")
    width = file.key(f"{architecture}.embedding_length")
    heads = file.key(f"{architecture}.attention.head_count")
    dimensions = Dimensions(
        architecture=architecture,
        layers=file.key(f"{architecture}.block_count"),
        width=width,
        heads=heads,
        kv_heads=file.meta.get(f"{architecture}.attention.head_count_kv", heads),
        head_size=file.meta.get(f"{architecture}.attention.key_length", width // heads),
        context=file.key(f"{architecture}.context_length"),
        rope_base=file.meta.get(f"{architecture}.rope.freq_base", 10_000.0),
        eps=file.key(f"{architecture}.attention.layer_norm_rms_epsilon"),
    )
    if (scaling := file.meta.get(f"{architecture}.rope.scaling.type", "none")) != "none":
        raise unsupported(file, f"{scaling} RoPE scaling")
    if file.meta.get(f"{architecture}.rope.dimension_count", dimensions.head_size) != dimensions.head_size:
        raise unsupported(file, "RoPE over a part of each head")
    layers = _LAYERS + _HEAD_NORMS if architecture == "qwen3" else _LAYERS
    known = {f"blk.{block}.{layer}.weight" for block in range(dimensions.layers) for layer in layers}
    for name in file.tensors:
        if name.startswith(("blk.", "rope_factors")) and name not in known:
            raise unsupported(file, f"the tensor {name}")
    return dimensions


def unsupported(file: GgufFile, what: str) -> OmniError:
    return file.error(f"the torch backend does not support {what}; use --backend builtin")
