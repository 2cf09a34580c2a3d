"""The VPM: a SigLIP encoder, and the resampler that turns any picture into a fixed number of embeddings."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn.functional import linear

from omni_pipeline.backends.builtin.layers import Linear, Weights, attend, joined, split_heads, to_numpy
from omni_pipeline.events import Floats
from omni_pipeline.gguf_file import GgufFile

_RESAMPLER_HEAD = 128
_RESAMPLER_EPS = 1e-6


class _Block:
    def __init__(self, weights: Weights, width: int, heads: int, eps: float, ffn_names: tuple[str, str]) -> None:
        self._heads = heads
        self._qkv = joined(*(weights.pair(f"attn_{name}", width, width) for name in "qkv"))
        self._out = weights.linear("attn_out", width, width)
        self._widen, self._narrow = (
            weights.linear(ffn_names[0], -1, width, "tanh"),
            weights.linear(ffn_names[1], width, -1),
        )
        self._attention_norm, self._mlp_norm = (weights.norm(name, width, eps) for name in ("ln1", "ln2"))

    def __call__(self, x: Tensor) -> Tensor:
        x = x + self._out(attend(*split_heads(self._qkv(self._attention_norm(x)), 3 * self._heads).chunk(3)))
        return x + self._narrow(self._widen(self._mlp_norm(x)))


class _Resampler:
    """Its queries are constants, so they are projected at load."""

    def __init__(self, weights: Weights, inputs: int) -> None:
        query = weights.tensor("query", -1, -1)
        width = query.shape[1]
        self._heads = heads = width // _RESAMPLER_HEAD
        self._kv = Linear(weights.tensor("kv.weight", width, inputs))
        self._kv_norm, self._out_norm = (weights.norm(name, width, _RESAMPLER_EPS) for name in ("ln_kv", "ln_post"))
        query = weights.norm("ln_q", width, _RESAMPLER_EPS)(query)
        self._query = split_heads(linear(query, *weights.pair("attn.q", width, width)), heads).contiguous()
        self._key, self._value, self._out = (weights.linear(f"attn.{name}", width, width) for name in ("k", "v", "out"))
        self._proj = Linear(weights.tensor("proj.weight", -1, width))
        self._frequencies = (10000.0 ** (-torch.arange(width // 4) / (width // 4))).to(weights.device)

    def __call__(self, x: Tensor, row: Tensor, column: Tensor) -> Tensor:
        features = self._kv_norm(self._kv(x))
        angles = [index[:, None] * self._frequencies for index in (column, row)]
        places = torch.cat([wave for angle in angles for wave in (angle.sin(), angle.cos())], dim=1)
        key, value = (split_heads(y, self._heads) for y in (self._key(features + places), self._value(features)))
        return self._proj(self._out_norm(self._out(attend(self._query, key, value))))


class Vpm:
    def __init__(self, file: GgufFile, device: torch.device) -> None:
        weights = Weights(file, device)
        width, heads, layers, self._patch = (
            int(file.key(f"clip.vision.{name}"))
            for name in ("embedding_length", "attention.head_count", "block_count", "patch_size")
        )
        eps = float(file.key("clip.vision.attention.layer_norm_epsilon"))
        kernel, bias = weights.pair("v.patch_embd", width, 3, self._patch, self._patch)
        self._embed = Linear(kernel.flatten(1), bias)
        self._positions = weights.tensor("v.position_embd.weight", -1, width)
        # The official file has the two FFN names the wrong way round, so the shape decides.
        swapped = file.shape("v.blk.0.ffn_down.weight")[-1] == width
        names = ("ffn_down", "ffn_up") if swapped else ("ffn_up", "ffn_down")
        self._blocks = [_Block(weights.under(f"v.blk.{n}"), width, heads, eps, names) for n in range(layers)]
        self._norm = weights.norm("v.post_ln", width, eps)
        self._resampler = _Resampler(weights.under("resampler"), width)

    def encode(self, pixels: Floats) -> Floats:
        device, patch, side = self._positions.device, self._patch, math.isqrt(len(self._positions))
        rows, columns = pixels.shape[1] // patch, pixels.shape[2] // patch
        patches = torch.from_numpy(pixels).to(device).view(3, rows, patch, columns, patch).permute(1, 3, 0, 2, 4)
        index = torch.arange(rows * columns, device=device)
        row, column = index // columns, index % columns
        x = self._embed(patches.reshape(rows * columns, -1))
        x += self._positions[side * (side * row // rows) + side * column // columns]
        for block in self._blocks:
            x = block(x)
        return to_numpy(self._resampler(self._norm(x), row, column))
