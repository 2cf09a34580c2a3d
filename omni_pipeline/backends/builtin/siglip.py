"""The VPM: a SigLIP encoder, and the resampler that turns any picture into a fixed number of embeddings."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear

from omni_pipeline.backends.builtin.device_function import DeviceFunction
from omni_pipeline.backends.builtin.layers import (
    EncoderBlock,
    Target,
    Weights,
    among_themselves,
    attend,
    attention_mask,
    split_heads,
    wave_angles,
)
from omni_pipeline.events import Floats
from omni_pipeline.weights.gguf_file import GgufFile

_RESAMPLER_HEAD = 128
_RESAMPLER_EPS = 1e-6
_LONGEST_SIDE = 12  # times a square tile's; the thinnest picture allowed has 10
_FIXED_AREA = 17 / 16  # times a square tile's, which holds all but very thin pictures


def _siglip_block(weights: Weights, width: int, heads: int, eps: float, *, swapped: bool) -> EncoderBlock:
    widen, narrow = ("ffn_down", "ffn_up") if swapped else ("ffn_up", "ffn_down")
    return EncoderBlock(
        heads=heads,
        attention_norm=weights.norm("ln1", width, eps),
        qkv=weights.joined(*(weights.pair(f"attn_{name}", width, width) for name in "qkv")),
        out=weights.linear("attn_out", width, width),
        mlp_norm=weights.norm("ln2", width, eps),
        widen=weights.linear(widen, -1, width, gelu="tanh"),
        narrow=weights.linear(narrow, width, -1),
    )


def cut_patches(pixels: Floats, patch: int) -> Floats:
    """[3, height, width] -> [patches, values], row by row."""
    rows, columns = pixels.shape[1] // patch, pixels.shape[2] // patch
    return pixels.reshape(3, rows, patch, columns, patch).transpose(1, 3, 0, 2, 4).reshape(rows * columns, -1)


class SiglipEncoder:
    """SigLIP's vision transformer: `embed`, then each of `blocks`, then `norm`."""

    def __init__(
        self, weights: Weights, *, patch: int, width: int, heads: int, layers: int, eps: float, swapped: bool = False
    ) -> None:
        kernel, bias = weights.pair("patch_embd", width, 3, patch, patch)
        self._embed = weights.product(kernel.flatten(1), bias)
        self.positions = weights.tensor("position_embd.weight", -1, width)
        self.blocks = [
            _siglip_block(weights.under(f"blk.{n}"), width, heads, eps, swapped=swapped) for n in range(layers)
        ]
        self.norm = weights.norm("post_ln", width, eps)

    def embed(self, patches: Tensor, position: Tensor) -> Tensor:
        return self._embed(patches) + self.positions[position]


class _Resampler:
    """Learned queries that attend to a picture's patches.

    All that is constant is folded at load: the queries, the position code, and the layers around the first norm.
    But for its division by each row's deviation that norm is linear, so keys and values come from the
    encoder's narrow rows in one product, and not from the LLM's wide ones in two.
    """

    def __init__(self, weights: Weights, inputs: int, longest_side: int) -> None:
        dtype = weights.target.dtype
        query = weights.tensor("query", -1, -1)
        width = query.shape[1]
        self._heads = heads = width // _RESAMPLER_HEAD
        query = weights.norm("ln_q", width, _RESAMPLER_EPS)(query)
        self._query = split_heads(linear(query, *weights.pair("attn.q", width, width)), heads).to(dtype).contiguous()

        widen = weights.tensor("kv.weight", width, inputs)
        widen = widen - widen.mean(0)
        self._centred = weights.product(widen)
        gain, shift = weights.pair("ln_kv", width)
        key, value = (weights.pair(f"attn.{name}", width, width) for name in "kv")
        folded = [(weight @ (gain[:, None] * widen), weight @ shift + bias) for weight, bias in (key, value)]
        self._key_value = weights.joined(*folded)
        angles = wave_angles(torch.arange(longest_side), width // 4)
        waves = torch.cat([angles.sin(), angles.cos()], dim=1).to(weights.target.device)
        self._columns, self._rows = (linear(waves, half).to(dtype) for half in key[0].chunk(2, dim=1))

        self._out = weights.linear("attn.out", width, width)
        self._out_norm = weights.norm("ln_post", width, _RESAMPLER_EPS)
        self._proj = weights.product(weights.tensor("proj.weight", -1, width))

    def __call__(self, x: Tensor, row: Tensor, column: Tensor, mask: Tensor | None) -> Tensor:
        variance = self._centred(x).float().square_().mean(1, keepdim=True)
        key, value = self._key_value(x * (variance + _RESAMPLER_EPS).rsqrt()).chunk(2, dim=1)
        key = split_heads(key + self._columns[column] + self._rows[row], self._heads)
        value = split_heads(value, self._heads)
        if mask is not None:
            mask = mask[:1].expand(self._query.shape[1], -1).contiguous()
        return self._proj(self._out_norm(self._out(attend(self._query, key, value, mask))))


class Vpm:
    def __init__(self, file: GgufFile, target: Target) -> None:
        weights = Weights(file, target)
        self._target = target
        self._patch = int(file.key("clip.vision.patch_size"))
        width = int(file.key("clip.vision.embedding_length"))
        self._encoder = SiglipEncoder(
            weights.under("v"),
            patch=self._patch,
            width=width,
            heads=int(file.key("clip.vision.attention.head_count")),
            layers=int(file.key("clip.vision.block_count")),
            eps=float(file.key("clip.vision.attention.layer_norm_epsilon")),
            # The official file has the two FFN names the wrong way round, so the shape decides.
            swapped=file.shape("v.blk.0.ffn_down.weight")[-1] == width,
        )
        side = int(file.key("clip.vision.image_size")) // self._patch
        self._resampler = _Resampler(weights.under("resampler"), width, _LONGEST_SIDE * side)
        self._least_patches = math.ceil(_FIXED_AREA * side**2) if target.fixed else 0
        self._run = DeviceFunction(self._encode, target, "the VPM")
        self._run.capture([self._plan(np.zeros((3, self._patch, self._patch), np.float32))])

    def encode(self, pixels: Floats) -> Floats:
        embeddings: Floats = self._run(*self._plan(pixels))
        return embeddings

    def _plan(self, pixels: Floats) -> tuple[object, ...]:
        """The host's share of a picture: the arguments of `_encode`."""
        patch = self._patch
        side = math.isqrt(len(self._encoder.positions))
        rows, columns = pixels.shape[1] // patch, pixels.shape[2] // patch
        patches = cut_patches(pixels, patch)
        padding = max(self._least_patches - len(patches), 0)
        row, column = np.divmod(np.pad(np.arange(len(patches)), (0, padding)), columns)
        position = side * (side * row // rows) + side * column // columns
        real = np.arange(len(row)) < len(patches) if self._target.fixed else None
        return np.pad(patches, ((0, padding), (0, 0))), position, row, column, real

    def _encode(self, patches: Tensor, position: Tensor, row: Tensor, column: Tensor, real: Tensor | None) -> Tensor:
        mask = None if real is None else attention_mask(real, len(real))
        x = self._encoder.embed(patches, position)
        for block in self._encoder.blocks:
            x = block(x, among_themselves(mask))
        return self._resampler(self._encoder.norm(x), row, column, mask)
