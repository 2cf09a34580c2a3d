"""The second half of the flow: a DiT, integrated from noise to mel with classifier-free guidance."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn.functional import linear, normalize, silu

from omni_pipeline.backends.builtin.dit_onnx import OnnxBlocks
from omni_pipeline.backends.builtin.dit_torch import DitPlan, DitState, TorchBlocks
from omni_pipeline.backends.builtin.layers import Norm, Target, Weights, wave_angles
from omni_pipeline.backends.builtin.seat_caches import SeatCaches
from omni_pipeline.minicpm.bundle import MEL_BINS, Bundle

_GUIDANCE = 0.7


class Dit:
    """The DiT's weights alone: a call brings the seats' state."""

    def __init__(self, bundle: Bundle, target: Target, steps: int, seats: int = 1) -> None:
        file = bundle["flow_matching"]
        weights = Weights(file, target, "estimator.")
        width = file.shape("estimator.in_proj.weight")[0]
        size = file.shape("estimator.blocks.0.attn.q_norm.weight")[0]
        schedule = 1 - torch.cos(torch.linspace(0, math.pi / 2, steps + 1))
        self._strides: list[float] = schedule.diff().tolist()
        times = silu(_embed_times(weights, schedule[:-1], width))
        blocks = [weights.under(f"blocks.{n}") for n in range(file.count("estimator.blocks."))]
        self._blocks = OnnxBlocks(blocks, times, size, seats) if target.tuned else TorchBlocks(blocks, times, size)
        self._in = weights.linear("in_proj", width, 4 * MEL_BINS)
        final = linear(times, *weights.pair("final_layer.adaLN_modulation.1", 2 * width, width))
        self._final_norms = [Norm(1 + scale, shift, 1e-6) for shift, scale in final.unflatten(1, (2, width))]
        self._out = weights.linear("final_layer.linear", MEL_BINS, width)
        self._speaker_layer = Weights(bundle["flow_extra"], target).pair("spk_embed_affine_layer", MEL_BINS, -1)

    def speaker(self, embedding: Tensor) -> Tensor:
        """A voice's raw speaker embedding -> [80]"""
        return linear(normalize(embedding, dim=0), *self._speaker_layer)

    def state(self, speakers: Tensor, caches: SeatCaches, history: Tensor) -> DitState:
        """`history` is [step and block, convolution, seat, branch, time, width]."""
        history = history.flatten(2, 4).unflatten(0, (len(self._strides), -1))
        bindings = self._blocks.bind(caches, history) if isinstance(self._blocks, OnnxBlocks) else []
        return DitState(speakers, caches, history, bindings)

    def __call__(self, x: Tensor, condition: Tensor, mel: Tensor | None, state: DitState, plan: DitPlan) -> Tensor:
        """Noise, the encoder's condition and, when a voice is being made, its mel: each [the batch's frames, 80]."""
        run_blocks = self._blocks.begin(state, plan)
        mel = torch.zeros_like(x) if mel is None else mel
        guide = torch.cat([condition.float(), state.speakers[plan.seats], mel], dim=1)
        guides = x.new_zeros(2 * len(x), 3 * MEL_BINS).index_copy_(0, plan.rows[0], guide)  # one branch sees only `x`
        for step, stride in enumerate(self._strides):
            h = run_blocks(self._in(torch.cat([x[plan.frames], guides], dim=1)).float(), step)
            guided, unguided = self._out(self._final_norms[step](h)).float()[plan.rows]
            x = x + stride * ((1 + _GUIDANCE) * guided - _GUIDANCE * unguided)
        return x


def _embed_times(weights: Weights, times: Tensor, width: int) -> Tensor:
    weight, bias = weights.pair("t_embedder.mlp.0", width, -1)
    angles = wave_angles(1000 * times, weight.shape[1] // 2)
    waves = torch.cat([angles.cos(), angles.sin()], dim=1).to(weights.target.device)
    return linear(silu(linear(waves, weight, bias)), *weights.pair("t_embedder.mlp.2", width, width))
