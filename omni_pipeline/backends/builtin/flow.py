"""The flow: the token encoder, then a DiT integrated from noise to mel with classifier-free guidance."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import linear, mish, normalize, pad, silu

from omni_pipeline.backends.builtin.layers import Conv, Norm, Weights, attend, joined, split_heads, to_numpy
from omni_pipeline.backends.builtin.slots import Slots
from omni_pipeline.backends.builtin.token_encoder import RECENT_FRAMES, TokenEncoder
from omni_pipeline.events import Floats
from omni_pipeline.minicpm.bundle import MEL_BINS, Bundle
from omni_pipeline.minicpm.token2wav import WINDOW_CODES

_GUIDANCE = 0.7


def _modulated_norms(shift: Tensor, scale: Tensor) -> list[Norm]:
    """The modulation depends on the ODE step alone, so it folds into one norm for each step."""
    return [Norm(1 + gain, bias.clone(), 1e-6) for bias, gain in zip(shift, scale, strict=True)]


class _Block:
    """Rows are [branch, time, width], so both branches share every matrix product."""

    def __init__(self, weights: Weights, times: Tensor, size: int) -> None:
        width = times.shape[1]
        self._heads = width // size
        modulation = linear(times, *weights.pair("adaLN_modulation.1", 9 * width, width)).unflatten(1, (3, 3, width))
        attention, mlp, conv = modulation.permute(1, 2, 0, 3)  # each (shift, scale, gate) x step
        self._norms = list(zip(*(_modulated_norms(*part[:2]) for part in (attention, conv, mlp)), strict=True))
        self._gates = list(zip(attention[2], conv[2], mlp[2], strict=True))

        self._qkv = joined(*(weights.pair(f"attn.to_{name}", width, width) for name in "qkv"))
        self._query_norm, self._key_norm = (weights.norm(f"attn.{name}_norm", size, 1e-5) for name in "qk")
        self._out = weights.linear("attn.proj", width, width)
        self._conv1, self._conv2 = (Conv(*weights.pair(f"conv.block.{n}", width, width, 3)) for n in (1, 6))
        self._conv_norm = weights.norm("conv.block.3", width, 1e-5)
        self._widen, self._narrow = weights.linear("mlp.fc1", -1, width, "tanh"), weights.linear("mlp.fc2", width, -1)

    def __call__(self, h: Tensor, step: int, cache: Tensor, slots: Tensor, history: Tensor) -> None:
        """Update `h` in place. `cache` is [2, branch, heads, length, size], and `history` [2, branch, 2, width]."""
        norms, gates = self._norms[step], self._gates[step]
        query, key, value = split_heads(self._qkv(norms[0](h)), 3 * self._heads).chunk(3, dim=1)
        cache[0].index_copy_(2, slots, self._key_norm(key))
        cache[1].index_copy_(2, slots, value)
        h.addcmul_(gates[0], self._out(attend(self._query_norm(query), cache[0], cache[1])))

        x = mish(self._conv_norm(self._conv1.causal(norms[1](h), history[0])), inplace=True)
        h.addcmul_(gates[1], self._conv2.causal(x, history[1]))
        h.addcmul_(gates[2], self._narrow(self._widen(norms[2](h))))


class TorchFlow:
    def __init__(self, bundle: Bundle, device: torch.device) -> None:
        file, steps = bundle["flow_matching"], bundle.ode_steps
        weights = Weights(file, device, "estimator.")
        prompt = Weights(bundle["prompt_cache"], device, "prompt_cache.")
        width, size = file.shape("estimator.in_proj.weight")[0], file.shape("estimator.blocks.0.attn.q_norm.weight")[0]
        blocks, heads = file.count("estimator.blocks."), width // size
        self._device = device
        self._encoder = TokenEncoder(bundle, device)

        schedule = 1 - torch.cos(torch.linspace(0, math.pi / 2, steps + 1))
        self._strides: list[float] = schedule.diff().tolist()
        times = silu(_embed_times(weights, schedule[:-1], width))
        self._blocks = [_Block(weights.under(f"blocks.{n}"), times, size) for n in range(blocks)]
        self._in = weights.linear("in_proj", width, 4 * MEL_BINS)
        final = linear(times, *weights.pair("final_layer.adaLN_modulation.1", 2 * width, width))
        self._final_norms = _modulated_norms(*final.chunk(2, dim=1))
        self._out = weights.linear("final_layer.linear", MEL_BINS, width)

        speaker = normalize(prompt.tensor("spk_cb", -1), dim=0)
        affine = Weights(bundle["flow_extra"], device).pair("spk_embed_affine_layer", MEL_BINS, len(speaker))
        self._speaker = linear(speaker, *affine)

        self._frames = frames = self._encoder.prompt_frames
        caches = prompt.tensor("estimator_att_cache", 2, steps * blocks * heads, frames, 2 * size)
        # [step, block, key or value, branch, head, slot, size]
        self._prompt_cache = caches.view(2, steps, blocks, heads, frames, 2, size).permute(1, 2, 5, 0, 3, 4, 6)
        self._cache = pad(self._prompt_cache, (0, 0, 0, RECENT_FRAMES + 2 * WINDOW_CODES)).contiguous()
        histories = prompt.tensor("estimator_cnn_cache", 2, steps * blocks, 2, 2 * width)
        # [step, block, convolution, branch, time, width]
        self._prompt_history = histories.view(2, steps, blocks, 2, 2, width).permute(1, 2, 4, 0, 3, 5)
        self._history = self._prompt_history.contiguous()
        self._slots = Slots(frames, RECENT_FRAMES)

    def reset(self) -> None:
        self._encoder.reset()
        self._history.copy_(self._prompt_history)
        if self._slots.overwritten:
            spoiled = slice(min(self._slots.overwritten), max(self._slots.overwritten) + 1)
            self._cache[..., spoiled, :] = self._prompt_cache[..., spoiled, :]
        self._slots = Slots(self._frames, RECENT_FRAMES)

    @torch.no_grad()
    def run(self, codes: Sequence[int], noise: Floats, final: bool) -> Floats:
        mu = self._encoder(self._indexes(codes), final)
        plan = self._slots.admit(len(mu))
        if plan.move_from:
            moved = self._cache.index_select(-2, self._indexes(plan.move_from))
            self._cache.index_copy_(-2, self._indexes(plan.move_to), moved)
        slots, cache = self._indexes(plan.new), self._cache[..., : plan.length, :]

        inputs = mu.new_zeros(2, len(mu), 4, MEL_BINS)  # x, mu, speaker, and a mel that only a prompt has
        inputs[0, :, 1], inputs[0, :, 2] = mu, self._speaker
        x = torch.from_numpy(noise).to(self._device).T
        for step, stride in enumerate(self._strides):
            inputs[:, :, 0] = x
            h = self._in(inputs.flatten(2))
            for block, block_cache, history in zip(self._blocks, cache[step], self._history[step], strict=True):
                block(h, step, block_cache, slots, history)
            guided, unguided = self._out(self._final_norms[step](h))
            x = x + stride * ((1 + _GUIDANCE) * guided - _GUIDANCE * unguided)
        return to_numpy(x.T)

    def _indexes(self, values: Sequence[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.long, device=self._device)


def _embed_times(weights: Weights, times: Tensor, width: int) -> Tensor:
    first = weights.pair("t_embedder.mlp.0", width, -1)
    half = first[0].shape[1] // 2
    angles = 1000 * times[:, None] * 10000.0 ** (-torch.arange(half) / half)
    waves = torch.cat([angles.cos(), angles.sin()], dim=1).to(weights.device)
    return linear(silu(linear(waves, *first)), *weights.pair("t_embedder.mlp.2", width, width))
