"""Two runs, item by item: is the difference more than chance?"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from omni_pipeline import OmniError
from omni_pipeline.evaluation.items import Item, Row, in_groups
from omni_pipeline.evaluation.results import Results, Summary, changed_settings
from omni_pipeline.evaluation.suites import Measure, Suite
from omni_pipeline.evaluation.summary import Z_95

_LEVEL = 0.05
_FLIPS = 20_000
_FEWEST_GROUPS = 6  # with fewer, not even a loss on every one is rarer than the level


def require_comparable(earlier: Results, items: Sequence[Item], scorer: str | None) -> None:
    if not any(earlier.row(item) for item in items):
        raise OmniError(f"{earlier.folder} has none of these items; was it run on another data set?")
    if earlier.summary.get("scorer") != scorer:
        theirs = earlier.summary.get("scorer")
        raise OmniError(f"{earlier.folder} was scored by {theirs}, and this run by {scorer}: score both alike")


def compare(suite: Suite, items: Sequence[Item], earlier: Results, now: Results) -> Summary:
    """An item whose data either run lacked is left out. One on which the engine failed counts as all wrong."""
    measures = {}
    for measure in suite.measures:
        groups = [_pairs(measure, group, earlier, now) for group in in_groups(items)]
        if groups := [group for group in groups if group]:
            measures[measure.name] = _difference(measure, groups)
    return {
        "earlier": str(earlier.folder),
        "changed": changed_settings(earlier.summary["settings"], now.summary["settings"]),
        "measures": measures,
    }


def _pairs(measure: Measure, items: Sequence[Item], earlier: Results, now: Results) -> list[tuple[float, float]]:
    nothing: Row = {}
    values = [(measure.of(earlier.row(item) or nothing), measure.of(now.row(item) or nothing)) for item in items]
    return [(before, after) for before, after in values if before is not None and after is not None]


def _difference(measure: Measure, groups: Sequence[Sequence[tuple[float, float]]]) -> dict[str, Any]:
    """A video's questions tend to change together, so the groups are what varies independently."""
    before, after = np.concatenate([np.array(group) for group in groups]).T
    gains = (after - before) * (1 if measure.higher_is_better else -1)
    totals = np.array([sum(later - first for first, later in group) for group in groups])
    sizes = np.array([len(group) for group in groups])
    difference = float(totals.sum() / sizes.sum())
    chance = _chance(totals)
    margin = None
    if len(groups) < _FEWEST_GROUPS:
        verdict = "too few items"
    else:
        spread = np.sum((totals - difference * sizes) ** 2) * len(groups) / (len(groups) - 1)
        margin = float(Z_95 * np.sqrt(spread) / sizes.sum())
        verdict = "no difference shown"
        if chance < _LEVEL:
            verdict = "better" if gains.sum() > 0 else "worse"
    return {
        "pairs": len(before),
        "earlier": float(before.mean()),
        "now": float(after.mean()),
        "difference": difference,
        "margin": margin,
        "worse": int((gains < 0).sum()),
        "better": int((gains > 0).sum()),
        "p": chance,
        "verdict": verdict,
    }


def _chance(totals: NDArray[np.float64]) -> float:
    """How often a difference this large comes about if each group's is as likely to go either way."""
    moved = totals[totals != 0]
    rng = np.random.default_rng(0)
    sums = np.zeros(_FLIPS)
    for total in moved:
        sums += total * rng.choice((-1, 1), _FLIPS)
    as_large = np.abs(sums) >= abs(moved.sum()) * (1 - 1e-9)
    return float((as_large.sum() + 1) / (_FLIPS + 1))
