"""The second half of the flow: a DiT, integrated from noise to mel with classifier-free guidance."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear, normalize, pad, silu

from omni_pipeline.backends.builtin.dit_onnx import OnnxBlocks
from omni_pipeline.backends.builtin.dit_torch import TorchBlocks
from omni_pipeline.backends.builtin.layers import Norm, Target, Weights
from omni_pipeline.backends.builtin.slots import RECENT_FRAMES, Indexes, Slots
from omni_pipeline.minicpm.bundle import MEL_BINS, Bundle

_GUIDANCE = 0.7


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
        blocks = [weights.under(f"blocks.{n}") for n in range(file.count("estimator.blocks."))]
        self._depth = len(blocks)
        self._blocks = (OnnxBlocks if target.tuned else TorchBlocks)(blocks, times, self._size)
        self._in = weights.linear("in_proj", width, 4 * MEL_BINS)
        final = linear(times, *weights.pair("final_layer.adaLN_modulation.1", 2 * width, width))
        self._final_norms = [Norm(1 + scale, shift, 1e-6) for shift, scale in final.unflatten(1, (2, width))]
        self._out = weights.linear("final_layer.linear", MEL_BINS, width)
        self._speaker_layer = Weights(bundle["flow_extra"], target).pair("spk_embed_affine_layer", MEL_BINS, -1)

    def use(self, prompt: Weights, frames: int, most_frames: int) -> None:
        """Start from a prompt cache of `frames` frames."""
        steps, blocks, width, size = len(self._strides), self._depth, self._width, self._size
        speaker = normalize(prompt.tensor("spk_cb", self._speaker_layer[0].shape[1]), dim=0)
        self._speaker = linear(speaker, *self._speaker_layer)
        self._most_frames = most_frames
        self._slots = Slots(frames, RECENT_FRAMES, most_frames, newest_first=True)
        caches = prompt.tensor("estimator_att_cache", 2, steps * blocks * width // size, frames, 2 * size)
        caches = caches.to(self._target.dtype).view(2, steps, blocks, width // size, frames, 2, size)
        # [step, block, key or value, branch, head, slot, size]
        self._prompt_cache = caches.permute(1, 2, 5, 0, 3, 4, 6)
        self._cache = pad(self._prompt_cache, (0, 0, 0, self._slots.capacity - frames)).contiguous()
        histories = prompt.tensor("estimator_cnn_cache", 2, steps * blocks, 2, 2 * width)
        # [step, block, convolution, branch, time, width]
        self._prompt_history = histories.view(2, steps, blocks, 2, 2, width).permute(1, 2, 4, 0, 3, 5)
        self._history = self._prompt_history.clone(memory_format=torch.contiguous_format)
        self._blocks.use(self._cache, self._history)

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
        self._cache[..., self._prompt_cache.shape[-2] :, :] = 0  # a mask does not hide NaN
        self._slots.reset()

    def plan(self, frames: int) -> tuple[Indexes, Indexes, Indexes]:
        """The host's share of a window: the last arguments of the call."""
        return np.arange(2) + frames, *self._slots.admit(frames, self._most_frames if self._target.fixed else None)

    def __call__(self, x: Tensor, mu: Tensor, mel: Tensor | None, *plan: Tensor) -> Tensor:
        """Noise, the condition and, when a voice is being made, its mel: each [frames, 80]."""
        self._blocks.begin(*plan)
        inputs = x.new_zeros(2, len(x), 4, MEL_BINS)
        inputs[0, :, 1], inputs[0, :, 2] = mu, self._speaker
        if mel is not None:
            inputs[0, :, 3] = mel
        for step, stride in enumerate(self._strides):
            inputs[:, :, 0] = x
            h = self._blocks(self._in(inputs.flatten(2)).float(), step)
            guided, unguided = self._out(self._final_norms[step](h)).float()
            x = x + stride * ((1 + _GUIDANCE) * guided - _GUIDANCE * unguided)
        return x


def _embed_times(weights: Weights, times: Tensor, width: int) -> Tensor:
    first = weights.pair("t_embedder.mlp.0", width, -1)
    half = first[0].shape[1] // 2
    angles = 1000 * times[:, None] * 10000.0 ** (-torch.arange(half) / half)
    waves = torch.cat([angles.cos(), angles.sin()], dim=1).to(weights.target.device)
    return linear(silu(linear(waves, *first)), *weights.pair("t_embedder.mlp.2", width, width))
