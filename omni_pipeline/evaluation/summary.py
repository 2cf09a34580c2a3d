"""From a run's rows to its scores, and whether those may be held against the gates."""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from omni_pipeline.evaluation.items import Item, Row
from omni_pipeline.evaluation.results import Summary
from omni_pipeline.evaluation.suites import Measure, QuestionSuite, Suite

Z_95 = 1.96


def summarise(suite: Suite, items: Sequence[Item], rows: Sequence[Row | None], caveats: Sequence[str]) -> Summary:
    """`rows` has each item's, or None. `caveats` are the caller's reasons why no gate can be judged."""
    done = [(item, row) for item, row in zip(items, rows, strict=True) if row and _is_finished(suite, row)]
    faults = [{name: row[name] for name in ("id", "fault", "error")} for _, row in done if "fault" in row]
    counts = {"chosen": len(items), "done": len(done), "faults": len(faults)}
    summary: Summary = {"items": counts, "scores": {}}
    for measure in suite.measures:
        scored = [(item, value) for item, row in done if (value := _value(suite, measure, row)) is not None]
        score = _score(suite, [value for _, value in scored])
        reasons = [*caveats, *_shortfalls(suite, len(items), [row for _, row in done], len(scored))]
        summary["scores"][measure.name] = score | {"gate": _gate(measure, score, reasons), "by": _by_category(scored)}
    if isinstance(suite, QuestionSuite):
        answered = [row["correct"] for _, row in done if row.get("letter")]
        summary["unanswered"] = [row["id"] for _, row in done if row.get("letter") == ""]
        summary["accuracy_of_answered"] = _score(suite, [100.0 * correct for correct in answered])
    else:
        summary |= _other_error_rates([row for _, row in done if "fault" not in row])
    return summary | {"faults": faults}


def _other_error_rates(rows: Sequence[Row]) -> Summary:
    """The harness's WER_NORMALIZED and WER_BELOW50. The second tells a few runaway sentences from general decay."""
    rates = [100 * row["wer"] for row in rows]
    words = [len(row["text"].split()) for row in rows]
    mild = [rate for rate in rates if rate <= 50]
    return {
        "wer_by_words": statistics.fmean(rates, words) if rates else None,
        "wer_up_to_50": statistics.fmean(mild) if mild else None,
    }


def _is_finished(suite: Suite, row: Row) -> bool:
    return "fault" in row or suite.measures[0].field in row


def _value(suite: Suite, measure: Measure, row: Row) -> float | None:
    """As in the harness, a question that could not be asked is wrong, and a sentence without its clip is left out."""
    if isinstance(suite, QuestionSuite) and "fault" in row:
        return 0.0
    return measure.of(row)


def _score(suite: Suite, values: Sequence[float]) -> dict[str, Any]:
    """The mean, and half the width of its 95% interval."""
    count = len(values)
    if not count:
        return {"value": None, "margin": None, "items": 0}
    mean = statistics.fmean(values)
    margin = None
    if isinstance(suite, QuestionSuite):  # Wilson's interval, which does not vanish when every answer is right
        share = mean / 100
        margin = 100 * Z_95 * math.sqrt(count * share * (1 - share) + Z_95**2 / 4) / (count + Z_95**2)
    elif count > 1:
        margin = Z_95 * statistics.stdev(values) / math.sqrt(count)
    return {"value": mean, "margin": margin, "items": count}


def _shortfalls(suite: Suite, chosen: int, rows: Sequence[Row], scored: int) -> list[str]:
    reasons = []
    if chosen != suite.official_items:
        reasons.append(f"it has {chosen:,} items, and the official set {suite.official_items:,}")
    if len(rows) < chosen:
        reasons.append("the run is not finished")
    if lacking := sum(row.get("fault") == "data" for row in rows):
        reasons.append(f"the data of {lacking:,} items is missing or damaged")
    if scored < len(rows) - lacking:
        reasons.append(f"it was measured for only {scored:,} items")
    return reasons


def _gate(measure: Measure, score: dict[str, Any], reasons: Sequence[str]) -> dict[str, Any]:
    gate = {"at_least" if measure.higher_is_better else "at_most": measure.gate}
    if reasons:
        return {**gate, "verdict": "not judged", "reasons": list(reasons)}
    value = round(score["value"], 9)  # 1809 of 2700 is 67 exactly
    passed = value >= measure.gate if measure.higher_is_better else value <= measure.gate
    return {**gate, "verdict": "passed" if passed else "failed", "reasons": []}


def _by_category(scored: Sequence[tuple[Item, float]]) -> dict[str, dict[str, dict[str, float]]]:
    found: defaultdict[str, defaultdict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for item, value in scored:
        for name, category in item.categories.items():
            found[name][category].append(value)
    return {
        name: {category: {"value": statistics.fmean(values), "items": len(values)} for category, values in each.items()}
        for name, each in found.items()
    }
