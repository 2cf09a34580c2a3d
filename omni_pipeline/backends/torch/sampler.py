"""`draw_by_rules` on the device, for a batch, at a fixed shape and with nothing read back."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from omni_pipeline.llm.decoder import Generation
from omni_pipeline.llm.sampling import LEAST_FACTOR

NOT_FINITE = -1  # stands for a token that was drawn from NaN or infinity


class Draws(NamedTuple):
    """Each row's rules and random numbers: arrays on the host, and tensors on the device. Most are [rows, 1]."""

    uniforms: Any  # [rows, steps]
    wanted: Any  # how many of the uniforms are not padding
    recent: Any  # [rows, window]: the newest is last, and -1 is none
    in_window: Any  # [rows, window]: 1 where the row's own window reaches
    temperature: Any
    penalty: Any
    stop: Any
    forbidden: Any  # a token, or -1
    top_k: Any
    top_p: Any
    least: Any
    ranked: bool  # whether any row has a top-k, which takes a sort


def plan_draws(generations: Sequence[Generation], rows: int, steps: int) -> Draws:
    """The rows after the generations' own are padding, and want no token."""
    rules = [each.rules for each in generations]
    rules += rules[:1] * (rows - len(rules))
    window = max(each.window for each in rules)
    uniforms = np.zeros((rows, steps), np.float32)
    wanted = np.zeros((rows, 1), np.int64)
    recent = np.full((rows, window), -1, np.int64)
    for row, generation in enumerate(generations):
        own_uniforms = generation.uniforms[:steps]
        uniforms[row, : len(own_uniforms)] = own_uniforms
        wanted[row] = len(own_uniforms)
        own_recent = generation.recent[-window:]
        recent[row, window - len(own_recent) :] = own_recent
    return Draws(
        uniforms=uniforms,
        wanted=wanted,
        recent=recent,
        in_window=np.array([np.arange(window) >= window - each.window for each in rules], np.float32),
        temperature=np.array([[each.temperature] for each in rules], np.float32),
        penalty=np.array([[each.penalty] for each in rules], np.float32),
        stop=np.array([[each.stop] for each in rules], np.int64),
        forbidden=np.array([[-1 if each.may_stop else each.stop] for each in rules], np.int64),
        top_k=np.array([[each.top_k] for each in rules], np.int64),
        top_p=np.array([[each.top_p] for each in rules], np.float32),
        least=np.array([[each.least] for each in rules], np.int64),
        ranked=any(each.top_k for each in rules),
    )


def draw(logits: Tensor, draws: Draws, recent: Tensor, uniform: Tensor) -> Tensor:
    """Float32 [rows, tokens] -> [rows, 1]. It sums in float32 and the host in float64, so they differ at a boundary."""
    places = torch.arange(logits.shape[1], device=logits.device)
    counts = torch.zeros_like(logits).scatter_add_(1, recent.clamp(min=0), draws.in_window * (recent >= 0))
    factors = (draws.penalty**counts).clamp(min=LEAST_FACTOR)
    logits = torch.where(logits > 0, logits / factors, logits * factors)
    logits = logits.masked_fill(places == draws.forbidden, -torch.inf)

    greedy = draws.temperature == 0
    best, best_token = logits.max(dim=1, keepdim=True)
    weights = ((logits - best) / draws.temperature.masked_fill(greedy, 1)).exp()
    if draws.ranked:
        order = torch.where(draws.top_k > 0, logits.argsort(dim=1, descending=True, stable=True), places)
        token = order.gather(1, _pick(_nucleus(weights.gather(1, order), draws, places), uniform, places))
    else:
        token = _pick(weights, uniform, places)
    return torch.where(greedy, best_token, token)


def _nucleus(weights: Tensor, draws: Draws, places: Tensor) -> Tensor:
    """Of weights in falling order, keep those up to `top_p` of the mass. A row without a top-k keeps all."""
    mass = weights.cumsum(1)
    size = (mass < draws.top_p * mass[:, -1:]).sum(1, keepdim=True) + 1
    size = torch.minimum(torch.maximum(size, draws.least), draws.top_k)
    return weights.masked_fill((places >= size) & (draws.top_k > 0), 0)


def _pick(weights: Tensor, uniform: Tensor, places: Tensor) -> Tensor:
    """The first place where the running sum passes `uniform` of the whole."""
    mass = weights.cumsum(1)
    place = (mass <= uniform * mass[:, -1:]).sum(1, keepdim=True)
    # Rounding can put the target past the total, and the very last place may be forbidden.
    last_allowed = (places * (weights > 0)).amax(1, keepdim=True)
    return torch.minimum(place, last_allowed)
