"""The `config.json` of a text model. Whatever would change the arithmetic is either read here or refused."""

from __future__ import annotations

from typing import Any, Literal, Self

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, model_validator

# By the name in `architectures`: GGUF's name for it.
ARCHITECTURES = {"LlamaForCausalLM": "llama", "Qwen3ForCausalLM": "qwen3", "MiniCPMForCausalLM": "minicpm"}
_ROPE_NEEDS = {
    "default": (),
    "llama3": ("factor", "original_max_position_embeddings"),
    "longrope": ("short_factor", "long_factor", "original_max_position_embeddings"),
}


class _Part(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class RopeConfig(_Part):
    rope_type: Literal["default", "llama3", "longrope"] = Field(
        default="default", validation_alias=AliasChoices("rope_type", "type")
    )
    rope_theta: PositiveFloat | None = None
    partial_rotary_factor: Literal[1] = 1
    factor: PositiveFloat | None = None
    original_max_position_embeddings: int = Field(default=0, ge=2)
    low_freq_factor: PositiveFloat = 1
    high_freq_factor: PositiveFloat = 4
    short_factor: tuple[PositiveFloat, ...] = ()
    long_factor: tuple[PositiveFloat, ...] = ()
    attention_factor: PositiveFloat | None = None

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if missing := [name for name in _ROPE_NEEDS[self.rope_type] if not getattr(self, name)]:
            raise ValueError(f"{self.rope_type} needs {' and '.join(missing)}")
        return self


class SparseConfig(_Part):
    """InfLLM-V2, with the makers' names and defaults."""

    kernel_size: PositiveInt = 32  # keys in a window
    kernel_stride: PositiveInt = 16
    block_size: PositiveInt = 64
    init_blocks: int = Field(default=1, ge=0)
    window_size: int = Field(default=2048, ge=0)  # the recent positions, whose blocks are always kept
    topk: PositiveInt = 64
    dense_len: int = 8192  # the positions before this attend to everything
    use_nope: Literal[False] = False

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if self.kernel_size % self.kernel_stride or self.block_size % self.kernel_stride:
            raise ValueError("kernel_stride should divide kernel_size and block_size")
        if self.topk <= self.init_blocks:
            raise ValueError("topk should be more than init_blocks")
        return self


class Fp8Config(_Part):
    quant_method: Literal["fp8"]
    weight_block_size: tuple[PositiveInt, PositiveInt]


class HfConfig(_Part):
    num_hidden_layers: PositiveInt
    hidden_size: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    max_position_embeddings: PositiveInt
    rms_norm_eps: PositiveFloat = 1e-6
    hidden_act: Literal["silu"] = "silu"
    use_sliding_window: Literal[False] = False
    partial_rotary_factor: Literal[1] = 1
    tie_word_embeddings: bool | None = None
    rope_theta: PositiveFloat = 10_000
    rope_scaling: RopeConfig = RopeConfig()
    rope_parameters: RopeConfig = RopeConfig()  # transformers 5 writes the two above here
    quantization_config: Fp8Config | None = None
    eos_token_id: int | list[int] = []
    # MiniCPM's alone
    scale_emb: float = 1
    scale_depth: float = 1
    dim_model_base: PositiveFloat = 1
    sparse_config: SparseConfig | None = None

    @model_validator(mode="before")
    @classmethod
    def _null_is_unset(cls, values: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in values.items() if value is not None}

    @property
    def rope(self) -> RopeConfig:
        """Users still add `rope_scaling` to a newer file, to lengthen the context."""
        return self.rope_scaling if "rope_scaling" in self.model_fields_set else self.rope_parameters
