"""Llama and Qwen3. Products and the cache are in the target's type; norms, RoPE and residual sums in float32."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from omni_pipeline.backends.builtin.layers import Linear, Target
from omni_pipeline.backends.torch.cache import Access, Cache, Rows
from omni_pipeline.backends.torch.dimensions import Dimensions
from omni_pipeline.backends.torch.rope import Rope, Rotation
from omni_pipeline.backends.torch.weights import matrix, pairs_to_halves, vector
from omni_pipeline.weights.gguf_file import GgufFile


class Transformer:
    def __init__(self, file: GgufFile, dimensions: Dimensions, target: Target, cache: Cache, rope: Rope) -> None:
        self._dimensions = dimensions
        self._cache = cache
        self._rope = rope
        self._blocks = [_Block(file, f"blk.{index}", dimensions, target) for index in range(dimensions.layers)]
        self._norm = vector(file, target, "output_norm.weight", dimensions.width)

    def __call__(self, x: Tensor, rows: Rows) -> Tensor:
        """Append [rows, length, width] to the rows' seats, and return the hidden state at each row's last position."""
        dimensions = self._dimensions
        access = self._cache.access(rows, x.shape[1])
        rotation = self._rope.at(access.positions)
        mask = access.visible.repeat(1, 1, dimensions.heads // dimensions.kv_heads, 1)
        for block, slots in zip(self._blocks, self._cache.layers, strict=True):
            x = block(x, rotation, mask, access, slots)
        last = (rows.counts - 1).clamp(min=0)[:, None, None].expand(-1, 1, dimensions.width)
        return _rms_norm(x.gather(1, last)[:, 0], self._norm, dimensions.eps)


class _Block:
    def __init__(self, file: GgufFile, name: str, dimensions: Dimensions, target: Target) -> None:
        self._dimensions = dimensions
        width, size, heads, kv_heads = dimensions.width, dimensions.head_size, dimensions.heads, dimensions.kv_heads

        def weight(layer: str, outputs: int, inputs: int) -> Tensor:
            return matrix(file, target, f"{name}.{layer}.weight", outputs, inputs)

        def scale(layer: str, channels: int) -> Tensor:
            return vector(file, target, f"{name}.{layer}.weight", channels)

        query_key = torch.cat([weight("attn_q", heads * size, width), weight("attn_k", kv_heads * size, width)])
        self._head_norm = None
        if dimensions.architecture == "qwen3":
            query_norm, key_norm = scale("attn_q_norm", size), scale("attn_k_norm", size)
            self._head_norm = torch.cat([query_norm.expand(heads, -1), key_norm.expand(kv_heads, -1)])
        else:
            query_key = pairs_to_halves(query_key, size)
        self._attention_norm = scale("attn_norm", width)
        self._qkv = Linear(target, torch.cat([query_key, weight("attn_v", kv_heads * size, width)]))
        self._out = Linear(target, weight("attn_output", width, heads * size))

        gate = weight("ffn_gate", -1, width)
        self._mlp_norm = scale("ffn_norm", width)
        self._gate_up = Linear(target, torch.cat([gate, weight("ffn_up", len(gate), width)]))
        self._down = Linear(target, weight("ffn_down", width, len(gate)))

    def __call__(self, x: Tensor, rotation: Rotation, mask: Tensor, access: Access, slots: Tensor) -> Tensor:
        heads, kv_heads, eps = self._dimensions.heads, self._dimensions.kv_heads, self._dimensions.eps
        qkv = self._qkv(_rms_norm(x, self._attention_norm, eps)).unflatten(-1, (heads + 2 * kv_heads, -1))
        query_key, value = qkv.split([heads + kv_heads, kv_heads], dim=2)
        if self._head_norm is not None:
            query_key = _rms_norm(query_key.float(), self._head_norm, eps)
        query, key = rotation(query_key).to(value.dtype).split([heads, kv_heads], dim=2)
        keys, values = access.join(slots, torch.stack([key, value], dim=2)).unbind(2)
        x = x + self._out(_attend(query, keys, values, mask))
        gate, up = self._gate_up(_rms_norm(x, self._mlp_norm, eps)).chunk(2, dim=-1)
        return x + self._down(functional.silu(gate) * up)


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return functional.rms_norm(x, x.shape[-1:], eps=eps) * weight


def _attend(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    """[rows, length, heads, size] over [rows, span, KV heads, size] -> [rows, length, heads * size]

    The heads that share a KV head become one longer run of queries, so the cache is read once and never repeated.
    The mask is boolean, since any other keeps an NPU off its fused attention.
    """
    rows, length, heads, size = query.shape
    grouped = query.transpose(1, 2).reshape(rows, keys.shape[2], -1, size)
    mixed = functional.scaled_dot_product_attention(grouped, keys.transpose(1, 2), values.transpose(1, 2), mask)
    return mixed.reshape(rows, heads, length, size).transpose(1, 2).flatten(2)
