"""Llama, Qwen3 and MiniCPM. Products and the cache are in the target's type; norms, RoPE and residuals in float32."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from omni_pipeline.backends.torch.attention import Attend, Attention
from omni_pipeline.backends.torch.cache import Rows
from omni_pipeline.backends.torch.dimensions import Dimensions
from omni_pipeline.backends.torch.quantised import GROUP
from omni_pipeline.backends.torch.rope import Rope, Rotation
from omni_pipeline.backends.torch.share import Share
from omni_pipeline.backends.torch.weights import Loader, pairs_to_halves


class Transformer:
    def __init__(self, loader: Loader, dimensions: Dimensions, share: Share, attention: Attention, rope: Rope) -> None:
        self._dimensions = dimensions
        self._attention = attention
        self._rope = rope
        self._blocks = [_Block(loader, layer, dimensions, share) for layer in range(dimensions.layers)]
        self._norm = loader.vector("output_norm.weight", dimensions.width) * dimensions.logit_scale

    def __call__(self, x: Tensor, rows: Rows, outputs: int = 1) -> Tensor:
        """Append [rows, length, width] to the rows' seats. Return [rows, outputs, width]: the last hidden states."""
        dimensions = self._dimensions
        if dimensions.embedding_scale != 1:
            x = x * dimensions.embedding_scale
        access = self._attention.cache.access(rows, x.shape[1])
        rotation = self._rope.at(access.positions)
        attend = self._attention.for_pass(rows, access)
        for block in self._blocks:
            x = block(x, rotation, attend)
        back = 1 if outputs == 1 else torch.arange(outputs, 0, -1, device=x.device)
        last = (rows.counts[:, None] - back).clamp(min=0)[:, :, None].expand(-1, -1, dimensions.width)
        return _rms_norm(x.gather(1, last), self._norm, dimensions.eps)


class _Block:
    """A rank holds some of the key heads with their queries, and some of the MLP's inner channels."""

    def __init__(self, loader: Loader, layer: int, dimensions: Dimensions, share: Share) -> None:
        self._layer = layer
        self._dimensions = dimensions
        self._total = share.total
        width, size = dimensions.width, dimensions.head_size
        group = dimensions.heads // dimensions.kv_heads
        self._kv_heads = len(share.of(dimensions.kv_heads))
        self._heads = group * self._kv_heads

        def name(part: str) -> str:
            return f"blk.{layer}.{part}.weight"

        def widening(part: str, outputs: int, unit: int) -> Tensor:
            return loader.matrix(name(part), outputs, width, rows=share.of(outputs, unit))

        def narrowing(part: str, inputs: int, unit: int) -> Tensor:
            return loader.matrix(name(part), width, inputs, columns=share.of(inputs, unit))

        queries, keys = dimensions.heads * size, dimensions.kv_heads * size
        query_key = torch.cat([widening("attn_q", queries, group * size), widening("attn_k", keys, size)])
        if dimensions.waves.paired:
            query_key = pairs_to_halves(query_key, size)
        self._head_norm = None
        if dimensions.architecture == "qwen3":
            query_norm, key_norm = loader.vector(name("attn_q_norm"), size), loader.vector(name("attn_k_norm"), size)
            self._head_norm = torch.cat([query_norm.expand(self._heads, -1), key_norm.expand(self._kv_heads, -1)])
        self._attention_norm = loader.vector(name("attn_norm"), width)
        self._qkv = loader.product(torch.cat([query_key, widening("attn_v", keys, size)]))
        self._out = loader.product(narrowing("attn_output", queries, group * size))

        inner, _ = loader.file.expect(name("ffn_gate"), -1, width)
        self._mlp_norm = loader.vector(name("ffn_norm"), width)
        self._gate_up = loader.product(torch.cat([widening(part, inner, GROUP) for part in ("ffn_gate", "ffn_up")]))
        self._down = loader.product(narrowing("ffn_down", inner, GROUP))

    def __call__(self, x: Tensor, rotation: Rotation, attend: Attend) -> Tensor:
        heads, kv_heads = self._heads, self._kv_heads
        eps, scale = self._dimensions.eps, self._dimensions.branch_scale
        qkv = self._qkv(_rms_norm(x, self._attention_norm, eps)).unflatten(-1, (heads + 2 * kv_heads, -1))
        query_key, value = qkv.split([heads + kv_heads, kv_heads], dim=2)
        if self._head_norm is not None:
            query_key = _rms_norm(query_key.float(), self._head_norm, eps)
        query, key = rotation(query_key).to(value.dtype).split([heads, kv_heads], dim=2)
        mixed = attend(self._layer, query, torch.stack([key, value], dim=2))
        x = x.add(self._total(self._out(mixed)), alpha=scale)
        gate, up = self._gate_up(_rms_norm(x, self._mlp_norm, eps)).chunk(2, dim=-1)
        return x.add(self._total(self._down(functional.silu(gate) * up)), alpha=scale)


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return functional.rms_norm(x, x.shape[-1:], eps=eps) * weight
