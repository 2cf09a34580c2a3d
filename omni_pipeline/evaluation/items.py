"""What a data set is made of, and how a part of one is chosen."""

from __future__ import annotations

import hashlib
import json
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

Row = dict[str, Any]  # an item's result, as items.jsonl holds it


@dataclass(frozen=True, kw_only=True)
class Item:
    id: str
    group: str  # its video, or its voice's clip. A group's items share their media, and run in one seat
    stratum: tuple[str, ...] = ()
    categories: Mapping[str, str] = field(default_factory=dict)  # the summary has a score for each value

    def digest(self) -> str:
        """Changes with what is asked, so that a result is never taken for another item's of the same id."""
        return hashlib.sha256(json.dumps([self.group, *self._content()]).encode()).hexdigest()[:12]

    def row(self, **result: object) -> Row:
        return {"id": self.id, "group": self.group, "digest": self.digest(), **result}

    def _content(self) -> list[str]:
        return []


@dataclass(frozen=True, kw_only=True)
class Question(Item):
    video: Path
    sound: Path | None
    prompt: str
    answer: str

    def _content(self) -> list[str]:
        return [self.video.name, self.prompt, self.answer]


@dataclass(frozen=True, kw_only=True)
class Sentence(Item):
    text: str
    clip: Path | None

    def _content(self) -> list[str]:
        return [self.text]


@dataclass(frozen=True, kw_only=True)
class Damaged(Item):
    """A row of the data set that cannot be asked. It still counts."""

    problem: str


Kind = TypeVar("Kind", bound=Item)


def in_groups(items: Sequence[Kind]) -> list[list[Kind]]:
    groups = defaultdict(list)
    for item in items:
        groups[item.group].append(item)
    return list(groups.values())


def stratified(items: Sequence[Item], share: float) -> list[Item]:
    """The harness's subset, of whole groups. The strata's quotas go by largest remainder, and are spread evenly."""
    groups = in_groups(items)
    strata = defaultdict(list)
    for first, *_ in groups:
        strata[first.stratum].append(first.group)
    exact = {stratum: len(names) * share for stratum, names in strata.items()}
    quotas = {stratum: math.floor(count) for stratum, count in exact.items()}
    spare = max(math.floor(len(groups) * share + 0.5), 1) - sum(quotas.values())
    for stratum in sorted(strata, key=lambda each: quotas[each] - exact[each])[:spare]:
        quotas[stratum] += 1
    chosen = set()
    for stratum, names in strata.items():
        quota = quotas[stratum]
        chosen |= {names[(2 * place + 1) * len(names) // (2 * quota)] for place in range(quota)}
    return [item for item in items if item.group in chosen]
