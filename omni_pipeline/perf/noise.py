"""How far two measurements may differ by chance."""

from __future__ import annotations

import math
from collections.abc import Sequence
from statistics import variance

# Student's t for 95%, two-sided, from 1 degree of freedom on.
_T = (12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26, 2.23)


def margin(first: Sequence[float], second: Sequence[float]) -> float:
    """The 95% margin of the difference of two means, by Welch's test. Each needs two values or more."""
    errors = [(variance(values) / len(values), len(values) - 1) for values in (first, second)]
    total = sum(error for error, _ in errors)
    if total < 1e-24:
        return 0.0
    return _t(total**2 / sum(error**2 / freedom for error, freedom in errors)) * math.sqrt(total)


def paired_margin(first: Sequence[float], second: Sequence[float]) -> float:
    """The same for values that correspond one to one, where what a pair has in common is no noise."""
    differences = [b - a for a, b in zip(first, second, strict=True)]
    return _t(len(differences) - 1) * math.sqrt(variance(differences) / len(differences))


def _t(freedom: float) -> float:
    return _T[max(round(freedom), 1) - 1] if freedom <= len(_T) else 1.96 + 2.6 / freedom
