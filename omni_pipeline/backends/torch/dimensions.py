"""What a transformer computes, from a GGUF file's header or a Hugging Face folder's config."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from omni_pipeline.errors import OmniError
from omni_pipeline.weights.gguf_file import GgufFile
from omni_pipeline.weights.hf_config import RopeConfig, SparseConfig
from omni_pipeline.weights.hf_folder import HfFolder
from omni_pipeline.weights.model_file import ModelFile

_GGUF_ARCHITECTURES = ("llama", "qwen3")
_LAYERS = ("attn_norm", "attn_q", "attn_k", "attn_v", "attn_output", "ffn_norm", "ffn_gate", "ffn_up", "ffn_down")
_HEAD_NORMS = ("attn_q_norm", "attn_k_norm")
_STRETCH = "rope_freqs.weight"


@dataclass(frozen=True)
class Waves:
    """RoPE's frequencies."""

    base: float
    paired: bool = False  # the file's Q and K rows are ordered to turn neighbouring channels, not a head's halves
    stretch: tuple[float, ...] = (1.0,)  # how many times longer each wave is than `base` makes it
    long_stretch: tuple[float, ...] = ()  # LongRoPE's, for a context of more than `short_context`
    short_context: float = math.inf
    amplitude: float = 1.0


@dataclass(frozen=True)
class Dimensions:
    architecture: str
    layers: int
    width: int
    heads: int
    kv_heads: int
    head_size: int
    context: int  # the one that it was trained for
    waves: Waves
    eps: float
    # MiniCPM's three scalings
    embedding_scale: float = 1.0
    branch_scale: float = 1.0
    logit_scale: float = 1.0
    sparse: SparseConfig | None = None  # if the model asks for sparse attention


def read_dimensions(file: ModelFile) -> Dimensions:
    """A file that asks for more than this transformer computes is refused: it would run, and talk nonsense."""
    if isinstance(file, HfFolder):
        dimensions = _of_folder(file)
    else:
        assert isinstance(file, GgufFile)
        dimensions = _of_gguf(file)
    layers = _LAYERS + _HEAD_NORMS if dimensions.architecture == "qwen3" else _LAYERS
    known = {f"blk.{block}.{layer}.weight" for block in range(dimensions.layers) for layer in layers}
    for name in file.tensors:
        if name.startswith(("blk.", "model.layers.", "lm_head.", "rope_factors")) and name not in known:
            raise unsupported(file, f"the tensor {name}")
    for name in sorted(known):
        file.shape(name)
    if dimensions.heads % dimensions.kv_heads:
        raise unsupported(file, f"{dimensions.heads} heads over {dimensions.kv_heads} key heads")
    return dimensions


def unsupported(file: ModelFile, what: str) -> OmniError:
    advice = "use --backend builtin" if isinstance(file, GgufFile) else "a GGUF file of it may run on --backend builtin"
    return file.error(f"the torch backend does not support {what}; {advice}")


def _of_gguf(file: GgufFile) -> Dimensions:
    architecture = file.key("general.architecture")
    if architecture not in _GGUF_ARCHITECTURES:
        raise unsupported(file, f"the architecture {architecture} in GGUF, only {' and '.join(_GGUF_ARCHITECTURES)}")
    width = file.key(f"{architecture}.embedding_length")
    heads = file.key(f"{architecture}.attention.head_count")
    head_size = file.meta.get(f"{architecture}.attention.key_length", width // heads)
    if (scaling := file.meta.get(f"{architecture}.rope.scaling.type", "none")) != "none":
        raise unsupported(file, f"{scaling} RoPE scaling")
    if file.meta.get(f"{architecture}.rope.dimension_count", head_size) != head_size:
        raise unsupported(file, "RoPE over a part of each head")
    waves = Waves(file.meta.get(f"{architecture}.rope.freq_base", 10_000.0), paired=architecture == "llama")
    if _STRETCH in file.tensors:
        waves = replace(waves, stretch=tuple(file.floats(_STRETCH, head_size // 2).tolist()))
    return Dimensions(
        architecture=architecture,
        layers=file.key(f"{architecture}.block_count"),
        width=width,
        heads=heads,
        kv_heads=file.meta.get(f"{architecture}.attention.head_count_kv", heads),
        head_size=head_size,
        context=file.key(f"{architecture}.context_length"),
        waves=waves,
        eps=file.key(f"{architecture}.attention.layer_norm_rms_epsilon"),
    )


def _of_folder(folder: HfFolder) -> Dimensions:
    config = folder.config
    head_size = config.head_dim or config.hidden_size // config.num_attention_heads
    dimensions = Dimensions(
        architecture=folder.architecture,
        layers=config.num_hidden_layers,
        width=config.hidden_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads or config.num_attention_heads,
        head_size=head_size,
        context=config.max_position_embeddings,
        waves=_waves(folder, head_size // 2),
        eps=config.rms_norm_eps,
        sparse=config.sparse_config,
    )
    if folder.architecture != "minicpm":
        return dimensions
    return replace(
        dimensions,
        embedding_scale=config.scale_emb,
        branch_scale=config.scale_depth / math.sqrt(dimensions.layers),
        logit_scale=config.dim_model_base / dimensions.width,
    )


def _waves(folder: HfFolder, count: int) -> Waves:
    config, rope = folder.config, folder.config.rope
    base = rope.rope_theta or config.rope_parameters.rope_theta or config.rope_theta
    if rope.rope_type == "llama3":
        return Waves(base, stretch=_llama3_stretch(rope, base, count))
    if rope.rope_type == "default":
        return Waves(base)
    if not len(rope.short_factor) == len(rope.long_factor) == count:
        raise folder.error(f"its config should have {count} values in both short_factor and long_factor")
    original = rope.original_max_position_embeddings
    growth = max(rope.factor or config.max_position_embeddings / original, 1)
    amplitude = rope.attention_factor or math.sqrt(1 + math.log(growth) / math.log(original))
    return Waves(base, False, rope.short_factor, rope.long_factor, short_context=original, amplitude=amplitude)


def _llama3_stretch(rope: RopeConfig, base: float, count: int) -> tuple[float, ...]:
    """Waves that turn often within the original context stay, and slow ones are stretched. Between, a blend."""
    turns = rope.original_max_position_embeddings * base ** (-np.arange(count) / count) / (2 * np.pi)
    speeds = np.interp(turns, [rope.low_freq_factor, rope.high_freq_factor], [1 / (rope.factor or 1), 1])
    return tuple((1 / speeds).tolist())
