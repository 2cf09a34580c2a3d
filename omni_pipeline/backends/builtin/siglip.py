"""The VPM: a SigLIP encoder, and the resampler that turns any picture into a fixed number of embeddings."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear

from omni_pipeline.backends.builtin.device_function import DeviceFunction
from omni_pipeline.backends.builtin.layers import Target, Weights, attend, attention_mask, split_heads
from omni_pipeline.events import Floats
from omni_pipeline.weights.gguf_file import GgufFile

_RESAMPLER_HEAD = 128
_RESAMPLER_EPS = 1e-6
_LONGEST_SIDE = 12  # times a square tile's; the thinnest picture allowed has 10
_FIXED_AREA = 17 / 16  # times a square tile's, which holds all but very thin pictures


class _Block:
    def __init__(self, weights: Weights, width: int, heads: int, eps: float, ffn_names: tuple[str, str]) -> None:
        self._heads = heads
        self._qkv = weights.joined(*(weights.pair(f"attn_{name}", width, width) for name in "qkv"))
        self._out = weights.linear("attn_out", width, width)
        self._widen, self._narrow = (
            weights.linear(ffn_names[0], -1, width, "tanh"),
            weights.linear(ffn_names[1], width, -1),
        )
        self._attention_norm, self._mlp_norm = (weights.norm(name, width, eps) for name in ("ln1", "ln2"))

    def __call__(self, x: Tensor, mask: Tensor | None) -> Tensor:
        query, key, value = split_heads(self._qkv(self._attention_norm(x)), 3 * self._heads).chunk(3)
        x = x + self._out(attend(query, key, value, mask))
        return x + self._narrow(self._widen(self._mlp_norm(x)))


class _Resampler:
    """All that is constant is folded at load: the queries, the position code, and the layers around the first norm.

    But for its division by each row's deviation that norm is linear, so keys and values come from the
    encoder's narrow rows in one product, and not from the LLM's wide ones in two.
    """

    def __init__(self, weights: Weights, inputs: int, longest_side: int) -> None:
        query, dtype = weights.tensor("query", -1, -1), weights.target.dtype
        width = query.shape[1]
        self._heads = heads = width // _RESAMPLER_HEAD
        query = weights.norm("ln_q", width, _RESAMPLER_EPS)(query)
        self._query = split_heads(linear(query, *weights.pair("attn.q", width, width)), heads).to(dtype).contiguous()

        widen, (gain, shift) = weights.tensor("kv.weight", width, inputs), weights.pair("ln_kv", width)
        widen = widen - widen.mean(0)
        self._centred = weights.product(widen)
        layers = [weights.pair(f"attn.{name}", width, width) for name in "kv"]
        folded = ((weight @ (gain[:, None] * widen), weight @ shift + bias) for weight, bias in layers)
        self._key_value = weights.joined(*folded)
        angles = torch.arange(longest_side)[:, None] * 10000.0 ** (-torch.arange(width // 4) / (width // 4))
        waves = torch.cat([angles.sin(), angles.cos()], dim=1).to(weights.target.device)
        self._columns, self._rows = (linear(waves, half).to(dtype) for half in layers[0][0].chunk(2, dim=1))

        self._out, self._out_norm = (
            weights.linear("attn.out", width, width),
            weights.norm("ln_post", width, _RESAMPLER_EPS),
        )
        self._proj = weights.product(weights.tensor("proj.weight", -1, width))

    def __call__(self, x: Tensor, row: Tensor, column: Tensor, mask: Tensor | None) -> Tensor:
        variance = self._centred(x).float().square_().mean(1, keepdim=True)
        key, value = self._key_value(x * (variance + _RESAMPLER_EPS).rsqrt()).chunk(2, dim=1)
        key, value = (split_heads(y, self._heads) for y in (key + self._columns[column] + self._rows[row], value))
        mask = None if mask is None else mask[:1].expand(self._query.shape[1], -1).contiguous()
        return self._proj(self._out_norm(self._out(attend(self._query, key, value, mask))))


class Vpm:
    def __init__(self, file: GgufFile, target: Target) -> None:
        weights, self._target = Weights(file, target), target
        width, heads, layers, self._patch = (
            int(file.key(f"clip.vision.{name}"))
            for name in ("embedding_length", "attention.head_count", "block_count", "patch_size")
        )
        eps = float(file.key("clip.vision.attention.layer_norm_epsilon"))
        kernel, bias = weights.pair("v.patch_embd", width, 3, self._patch, self._patch)
        self._embed = weights.product(kernel.flatten(1), bias)
        self._positions = weights.tensor("v.position_embd.weight", -1, width)
        # The official file has the two FFN names the wrong way round, so the shape decides.
        swapped = file.shape("v.blk.0.ffn_down.weight")[-1] == width
        names = ("ffn_down", "ffn_up") if swapped else ("ffn_up", "ffn_down")
        self._blocks = [_Block(weights.under(f"v.blk.{n}"), width, heads, eps, names) for n in range(layers)]
        self._norm = weights.norm("v.post_ln", width, eps)
        side = int(file.key("clip.vision.image_size")) // self._patch
        self._resampler = _Resampler(weights.under("resampler"), width, _LONGEST_SIDE * side)
        self._least_patches = math.ceil(_FIXED_AREA * side**2) if target.fixed else 0
        self._run = DeviceFunction(self._encode, target)
        self._run.capture([self._plan(np.zeros((3, self._patch, self._patch), np.float32))])

    def encode(self, pixels: Floats) -> Floats:
        return self._run(*self._plan(pixels))

    def _plan(self, pixels: Floats) -> tuple[object, ...]:
        patch, side = self._patch, math.isqrt(len(self._positions))
        rows, columns = pixels.shape[1] // patch, pixels.shape[2] // patch
        patches = pixels.reshape(3, rows, patch, columns, patch).transpose(1, 3, 0, 2, 4).reshape(rows * columns, -1)
        padding = max(self._least_patches - len(patches), 0)
        row, column = np.divmod(np.pad(np.arange(len(patches)), (0, padding)), columns)
        position = side * (side * row // rows) + side * column // columns
        real = np.arange(len(row)) < len(patches) if self._target.fixed else None
        return np.pad(patches, ((0, padding), (0, 0))), position, row, column, real

    def _encode(self, patches: Tensor, position: Tensor, row: Tensor, column: Tensor, real: Tensor | None) -> Tensor:
        mask = None if real is None else attention_mask(real, len(real), self._target.dtype)
        x = self._embed(patches) + self._positions[position]
        for block in self._blocks:
            x = block(x, mask)
        return self._resampler(self._norm(x), row, column, mask)
