"""The second half of the flow: a DiT, integrated from noise to mel with classifier-free guidance."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn.functional import linear, normalize, silu

from omni_pipeline.backends.builtin.dit_onnx import OnnxBlocks
from omni_pipeline.backends.builtin.dit_torch import DitPlan, DitState, TorchBlocks
from omni_pipeline.backends.builtin.layers import Norm, Target, Weights, wave_angles
from omni_pipeline.minicpm.bundle import MEL_BINS, Bundle

_GUIDANCE = 0.7


class Dit:
    """The DiT's weights alone: a call brings its seat's state."""

    def __init__(self, bundle: Bundle, target: Target, steps: int) -> None:
        file = bundle["flow_matching"]
        weights = Weights(file, target, "estimator.")
        width = file.shape("estimator.in_proj.weight")[0]
        size = file.shape("estimator.blocks.0.attn.q_norm.weight")[0]
        schedule = 1 - torch.cos(torch.linspace(0, math.pi / 2, steps + 1))
        self._strides: list[float] = schedule.diff().tolist()
        times = silu(_embed_times(weights, schedule[:-1], width))
        blocks = [weights.under(f"blocks.{n}") for n in range(file.count("estimator.blocks."))]
        self._blocks = OnnxBlocks(blocks, times, size) if target.tuned else TorchBlocks(blocks, times, size)
        self._in = weights.linear("in_proj", width, 4 * MEL_BINS)
        final = linear(times, *weights.pair("final_layer.adaLN_modulation.1", 2 * width, width))
        self._final_norms = [Norm(1 + scale, shift, 1e-6) for shift, scale in final.unflatten(1, (2, width))]
        self._out = weights.linear("final_layer.linear", MEL_BINS, width)
        self._speaker_layer = Weights(bundle["flow_extra"], target).pair("spk_embed_affine_layer", MEL_BINS, -1)

    def speaker(self, embedding: Tensor) -> Tensor:
        """A voice's raw speaker embedding -> [80]"""
        return linear(normalize(embedding, dim=0), *self._speaker_layer)

    def state(self, speaker: Tensor, cache: Tensor, history: Tensor) -> DitState:
        """From a seat's memory, in which step and block are one axis."""
        cache = cache.unflatten(0, (len(self._strides), -1))
        history = history.unflatten(0, (len(self._strides), -1))
        bindings = self._blocks.bind(cache, history) if isinstance(self._blocks, OnnxBlocks) else []
        return DitState(speaker, cache, history, bindings)

    def __call__(self, x: Tensor, condition: Tensor, mel: Tensor | None, state: DitState, plan: DitPlan) -> Tensor:
        """Noise, the encoder's condition and, when a voice is being made, its mel: each [frames, 80]."""
        run_blocks = self._blocks.begin(state, plan)
        inputs = x.new_zeros(2, len(x), 4, MEL_BINS)  # the second branch sees only `x`
        inputs[0, :, 1] = condition
        inputs[0, :, 2] = state.speaker
        if mel is not None:
            inputs[0, :, 3] = mel
        for step, stride in enumerate(self._strides):
            inputs[:, :, 0] = x
            h = run_blocks(self._in(inputs.flatten(2)).float(), step)
            guided, unguided = self._out(self._final_norms[step](h)).float()
            x = x + stride * ((1 + _GUIDANCE) * guided - _GUIDANCE * unguided)
        return x


def _embed_times(weights: Weights, times: Tensor, width: int) -> Tensor:
    weight, bias = weights.pair("t_embedder.mlp.0", width, -1)
    angles = wave_angles(1000 * times, weight.shape[1] // 2)
    waves = torch.cat([angles.cos(), angles.sin()], dim=1).to(weights.target.device)
    return linear(silu(linear(waves, weight, bias)), *weights.pair("t_embedder.mlp.2", width, width))
