"""The second half of the flow: a DiT, integrated from noise to mel with classifier-free guidance."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear, normalize, pad, silu

from omni_pipeline.backends.builtin.layers import Norm, Target, Weights, attend, attention_mask, split_heads
from omni_pipeline.backends.builtin.slots import RECENT_FRAMES, Indexes, Slots
from omni_pipeline.minicpm.bundle import MEL_BINS, Bundle

_GUIDANCE = 0.7


def _modulated_norms(shift: Tensor, scale: Tensor) -> list[Norm]:
    """The modulation depends on the ODE step alone, so it folds into one norm for each step."""
    return [Norm(1 + gain, bias.clone(), 1e-6) for bias, gain in zip(shift, scale, strict=True)]


def _mish(x: Tensor) -> Tensor:
    """x tanh(ln(1 + e^x)) with one transcendental function in place of three: more calls, but quicker on a CPU."""
    return x.addcdiv(x, x.exp().add_(1).square_().add_(1), value=-2)


class _Block:
    """Rows are [branch, time, width], so both branches share every matrix product."""

    def __init__(self, weights: Weights, times: Tensor, size: int) -> None:
        width, target = times.shape[1], weights.target
        self._heads = width // size
        modulation = linear(times, *weights.pair("adaLN_modulation.1", 9 * width, width)).unflatten(1, (3, 3, width))
        attention, mlp, conv = modulation.permute(1, 2, 0, 3)  # each (shift, scale, gate) x step
        self._norms = list(zip(*(_modulated_norms(*part[:2]) for part in (attention, conv, mlp)), strict=True))
        self._gates = list(zip(attention[2], conv[2], mlp[2], strict=True))

        self._qkv = weights.joined(*(weights.pair(f"attn.to_{name}", width, width) for name in "qkv"))
        self._query_norm, self._key_norm = (weights.norm(f"attn.{n}_norm", size, 1e-5, target.dtype) for n in "qk")
        self._out = weights.linear("attn.proj", width, width)
        self._conv1, self._conv2 = (weights.conv(f"conv.block.{n}", width, width, 3) for n in (1, 6))
        self._conv_norm = weights.norm("conv.block.3", width, 1e-5)
        self._mish = _mish if target.tuned else torch.nn.functional.mish
        self._widen, self._narrow = weights.linear("mlp.fc1", -1, width, "tanh"), weights.linear("mlp.fc2", width, -1)

    def __call__(
        self, h: Tensor, step: int, cache: Tensor, history: Tensor, new: Tensor, tail: Tensor, mask: Tensor | None
    ) -> None:
        """Update `h` in place. `cache` is [2, branch, heads, slots, size], and `history` [2, branch, 2, width]."""
        norms, gates = self._norms[step], self._gates[step]
        query, key, value = split_heads(self._qkv(norms[0](h)), 3 * self._heads).chunk(3, dim=1)
        cache[0].index_copy_(2, new, self._key_norm(key))
        cache[1].index_copy_(2, new, value)
        h.addcmul_(gates[0], self._out(attend(self._query_norm(query), cache[0], cache[1], mask)))

        x = self._mish(self._conv_norm(self._conv1.causal(norms[1](h), history[0], tail)))
        h.addcmul_(gates[1], self._conv2.causal(x, history[1], tail))
        h.addcmul_(gates[2], self._narrow(self._widen(norms[2](h))))


class Dit:
    def __init__(self, bundle: Bundle, target: Target, steps: int) -> None:
        file = bundle["flow_matching"]
        weights = Weights(file, target, "estimator.")
        self._target = target
        self._width = width = file.shape("estimator.in_proj.weight")[0]
        self._size = file.shape("estimator.blocks.0.attn.q_norm.weight")[0]
        schedule = 1 - torch.cos(torch.linspace(0, math.pi / 2, steps + 1))
        self._strides: list[float] = schedule.diff().tolist()
        times = silu(_embed_times(weights, schedule[:-1], width))
        blocks = range(file.count("estimator.blocks."))
        self._blocks = [_Block(weights.under(f"blocks.{n}"), times, self._size) for n in blocks]
        self._in = weights.linear("in_proj", width, 4 * MEL_BINS)
        final = linear(times, *weights.pair("final_layer.adaLN_modulation.1", 2 * width, width))
        self._final_norms = _modulated_norms(*final.chunk(2, dim=1))
        self._out = weights.linear("final_layer.linear", MEL_BINS, width)
        self._speaker_layer = Weights(bundle["flow_extra"], target).pair("spk_embed_affine_layer", MEL_BINS, -1)

    def use(self, prompt: Weights, frames: int, most_frames: int) -> None:
        """Start from a prompt cache of `frames` frames."""
        steps, blocks, width, size = len(self._strides), len(self._blocks), self._width, self._size
        speaker = normalize(prompt.tensor("spk_cb", self._speaker_layer[0].shape[1]), dim=0)
        self._speaker = linear(speaker, *self._speaker_layer)
        self._most_frames = most_frames
        self._slots = Slots(frames, RECENT_FRAMES, most_frames, newest_first=True)
        caches = prompt.tensor("estimator_att_cache", 2, steps * blocks * width // size, frames, 2 * size)
        caches = caches.to(self._target.dtype).view(2, steps, blocks, width // size, frames, 2, size)
        self._prompt_cache = caches.permute(
            1, 2, 5, 0, 3, 4, 6
        )  # [step, block, key or value, branch, head, slot, size]
        self._cache = pad(self._prompt_cache, (0, 0, 0, self._slots.capacity - frames)).contiguous()
        histories = prompt.tensor("estimator_cnn_cache", 2, steps * blocks, 2, 2 * width)
        # [step, block, convolution, branch, time, width]
        self._prompt_history = histories.view(2, steps, blocks, 2, 2, width).permute(1, 2, 4, 0, 3, 5)
        self._history = self._prompt_history.clone(memory_format=torch.contiguous_format)

    def state(self, frames: int) -> dict[str, Tensor]:
        """After one window from an empty prompt: that window as a prompt, in the file's layout."""
        return {
            "estimator_cnn_cache": self._history.permute(3, 0, 1, 4, 2, 5).flatten(4).flatten(1, 2),
            "estimator_att_cache": self._cache[..., :frames, :].permute(3, 0, 1, 4, 5, 2, 6).flatten(5).flatten(1, 3),
        }

    def reset(self) -> None:
        self._history.copy_(self._prompt_history)
        if self._slots.overwritten:
            spoiled = slice(min(self._slots.overwritten), max(self._slots.overwritten) + 1)
            self._cache[..., spoiled, :] = self._prompt_cache[..., spoiled, :]
        if self._target.fixed:  # unused slots are then attended under a mask, which does not hide NaN
            self._cache[..., self._prompt_cache.shape[-2] :, :] = 0
        self._slots.reset()

    def plan(self, frames: int) -> tuple[Indexes, Indexes, int, Indexes | None]:
        """The host's share of a window: the last arguments of the call."""
        new, places = self._slots.admit(frames, self._most_frames if self._target.fixed else None)
        return np.arange(2) + frames, new, len(places), places if self._target.fixed or places.min() < 0 else None

    def __call__(
        self, x: Tensor, mu: Tensor, mel: Tensor | None, tail: Tensor, new: Tensor, slots: int, places: Tensor | None
    ) -> Tensor:
        """Noise, the condition and, when a voice is being made, its mel: each [frames, 80]."""
        mask = None if places is None else attention_mask(places >= 0, len(x), self._target.dtype)
        inputs = x.new_zeros(2, len(x), 4, MEL_BINS)
        inputs[0, :, 1], inputs[0, :, 2] = mu, self._speaker
        if mel is not None:
            inputs[0, :, 3] = mel
        for step, stride in enumerate(self._strides):
            inputs[:, :, 0] = x
            h = self._in(inputs.flatten(2)).float()
            for block, cache, history in zip(self._blocks, self._cache[step], self._history[step], strict=True):
                block(h, step, cache[..., :slots, :], history, new, tail, mask)
            guided, unguided = self._out(self._final_norms[step](h)).float()
            x = x + stride * ((1 + _GUIDANCE) * guided - _GUIDANCE * unguided)
        return x


def _embed_times(weights: Weights, times: Tensor, width: int) -> Tensor:
    first = weights.pair("t_embedder.mlp.0", width, -1)
    half = first[0].shape[1] // 2
    angles = 1000 * times[:, None] * 10000.0 ** (-torch.arange(half) / half)
    waves = torch.cat([angles.cos(), angles.sin()], dim=1).to(weights.target.device)
    return linear(silu(linear(waves, *first)), *weights.pair("t_embedder.mlp.2", width, width))
