"""Drawing tokens from logits, on random streams that belong to one stage each."""

from __future__ import annotations

import zlib

import numpy as np

from omni_pipeline.errors import OmniError
from omni_pipeline.events import Floats

_ANY_CAUSE = (
    "a model file is damaged, or the device computed wrongly "
    "(try flash_attention=false for a decoder, and precision=float32 for the others)"
)


def random_stream(seed: int, stage: str, turn: int = 0) -> np.random.Generator:
    """A stream for each turn, so that how far an interrupted turn got cannot change the next one."""
    return np.random.default_rng([seed, zlib.crc32(stage.encode()), turn])


def finite(values: Floats, what: str, cause: str = _ANY_CAUSE) -> Floats:
    if not np.isfinite(values).all():
        raise OmniError(f"NaN or infinity in {what}: {cause}")
    return values


def draw(logits: Floats, rng: np.random.Generator, temperature: float, top_k: int = 0, top_p: float = 1.0) -> int:
    """Temperature, top-k (0: all), then top-p, which keeps the token that crosses it."""
    if temperature == 0:
        return int(logits.argmax())
    tokens = np.argpartition(logits, -top_k)[-top_k:] if 0 < top_k < len(logits) else np.arange(len(logits))
    if top_k or top_p < 1:
        tokens = tokens[np.lexsort((tokens, -logits[tokens]))]
    scores = logits[tokens].astype(np.float64)
    total = np.cumsum(np.exp((scores - scores.max()) / temperature))
    kept = total[np.searchsorted(total, top_p * total[-1])]
    return int(tokens[np.searchsorted(total, rng.random() * kept, side="right")])


def penalise(logits: Floats, tokens: list[int], factors: Floats | float) -> None:
    """Make these tokens less likely, in place, whatever the sign of their logits."""
    logits[tokens] = np.where(logits[tokens] > 0, logits[tokens] / factors, logits[tokens] * factors)
