"""Drawing tokens from logits, on random streams that belong to one stage each."""

from __future__ import annotations

import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from omni_pipeline.errors import OmniError
from omni_pipeline.events import Floats

LEAST_FACTOR = 1e-20  # of a penalty. A smaller one would make a logit infinite, and fail the whole batch
_ANY_CAUSE = (
    "a model file is damaged, or the device computed wrongly "
    "(try flash_attention=false for a decoder, and precision=float32 for the others)"
)


@dataclass(frozen=True)
class DrawRules:
    """How `Decoder.generate` draws. They are data, so that a device can follow them without the host."""

    temperature: float  # 0 is greedy
    penalty: float  # applied once for each time that a token is among the last `window`
    window: int
    stop: int  # the token that ends a generation
    may_stop: bool = True
    # With a `top_k`, the candidates are the best tokens up to `top_p` of the whole mass: `least` to `top_k` of them.
    top_k: int = 0
    top_p: float = 1.0
    least: int = 1


def random_stream(seed: int, stage: str, turn: int = 0) -> np.random.Generator:
    """A stream for each turn, so that how far an interrupted turn got cannot change the next one."""
    return np.random.default_rng([seed, zlib.crc32(stage.encode()), turn])


def finite(values: Floats, what: str, cause: str = "") -> Floats:
    if not np.isfinite(values).all():
        raise not_finite(what, cause)
    return values


def not_finite(what: str, cause: str) -> OmniError:
    return OmniError(f"NaN or infinity in {what}: {cause or _ANY_CAUSE}")


def draw(logits: Floats, uniform: float, temperature: float, top_k: int = 0, top_p: float = 1.0) -> int:
    """Temperature, top-k (0: all), then top-p, which keeps the token that crosses it. `uniform` is from 0 to 1."""
    if temperature == 0:
        return int(logits.argmax())
    tokens = np.argpartition(logits, -top_k)[-top_k:] if 0 < top_k < len(logits) else np.arange(len(logits))
    if top_k or top_p < 1:
        tokens = tokens[np.lexsort((tokens, -logits[tokens]))]
    total = _running_mass(logits[tokens], temperature)
    kept = total[np.searchsorted(total, top_p * total[-1])]
    return int(tokens[np.searchsorted(total, uniform * kept, side="right")])


def draw_by_rules(logits: Floats, rules: DrawRules, recent: Sequence[int], uniform: float) -> int:
    logits = logits.copy()
    counts = Counter(recent[-rules.window :])
    penalise(logits, list(counts), np.array([rules.penalty**count for count in counts.values()], np.float32))
    if not rules.may_stop:
        logits[rules.stop] = -np.inf
    if not rules.top_k:
        return draw(logits, uniform, rules.temperature)
    total = _running_mass(np.sort(logits)[::-1], rules.temperature or 1)
    nucleus = int(np.searchsorted(total, rules.top_p * total[-1])) + 1
    return draw(logits, uniform, rules.temperature, min(max(nucleus, rules.least), rules.top_k))


def penalise(logits: Floats, tokens: list[int], factors: Floats | float) -> None:
    """Make these tokens less likely, in place, whatever the sign of their logits."""
    factors = np.maximum(factors, LEAST_FACTOR, dtype=np.float32)
    logits[tokens] = np.where(logits[tokens] > 0, logits[tokens] / factors, logits[tokens] * factors)


def _running_mass(logits: Floats, temperature: float) -> NDArray[np.float64]:
    scores = logits.astype(np.float64)
    return np.cumsum(np.exp((scores - scores.max()) / temperature))
