"""Reads npu-smi. Its columns move from one driver to the next, so only bars and labels are relied on."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import TypeVar

from omni_pipeline.devices.tools import ToolError, ask, labelled
from omni_pipeline.runtime.placement import parse_cpus

T = TypeVar("T")
Usage = dict[str, int]

_BUS_ID = re.compile(r"[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-9a-f]")
_LISTED_USAGE = ("aicore_percent", "hbm_used_mb", "hbm_total_mb")  # the part of a Usage that a Chip has too
_RATES = {
    "aicore usage rate(%)": "aicore_percent",
    "aivector usage rate(%)": "aivector_percent",
    "npu utilization(%)": "npu_percent",
    "hbm bandwidth usage rate(%)": "hbm_bandwidth_percent",
}


@dataclass
class Chip:
    logical: int  # from 0 over the chips that this container was given: ASCEND_RT_VISIBLE_DEVICES takes these
    card: int  # npu-smi's `-i`; a container keeps the host's numbers
    chip: int  # within its card: a 910C has two
    name: str
    health: str | None = None
    bus_id: str | None = None  # in lower case, as sysfs has it
    aicore_percent: int | None = None
    hbm_used_mb: int | None = None
    hbm_total_mb: int | None = None
    processes: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"{self.name}, logical {self.logical}, card {self.card}, chip {self.chip}"


def parse_info(text: str) -> list[Chip]:
    """`info`: two rows for each chip, then a table of processes."""
    table, _, rest = text.partition("Process id")
    processes = [row for row in _cells(rest) if len(row) >= 4]
    chips: list[Chip] = []
    for upper, lower in pairwise(row for row in _cells(table) if len(row) == 3):
        title = re.fullmatch(r"([0-9]+)\s+(\S*[A-Za-z].*|[0-9]{3,})", upper[0])
        numbers = re.fullmatch(r"([0-9]+)(\s+[0-9]{1,2})?", lower[0])
        if not (title and numbers):
            continue
        chip = Chip(len(chips), int(title[1]), int(numbers[1]), title[2], health=upper[1], bus_id=_bus_id(lower[1]))
        if aicore := re.match(r"[0-9]+(?=\s+[^/\s])", lower[2]):
            chip.aicore_percent = int(aicore[0])
        if "HBM-Usage" in table and (memory := re.search(r"([0-9]+)\s*/\s*([0-9]+)$", lower[2])):
            chip.hbm_used_mb, chip.hbm_total_mb = map(int, memory.groups())
        own = [row for row in processes if row[0].split() == [str(chip.card), str(chip.chip)]]
        chip.processes = tuple(f"{row[2]} (pid {row[1]}, {row[3]} MB)" for row in own)
        chips.append(chip)
    return chips


def parse_map(text: str) -> list[Chip]:
    """`info -m`. The rows of a card's controller have no logical number."""
    rows = re.findall(r"^\s*([0-9]+)[ \t]+([0-9]+)[ \t]+([0-9]+)[ \t]+(?:[0-9]+[ \t]+)?(\S.*?)\s*$", text, re.M)
    return [
        Chip(int(logical), int(card), int(chip), name.removeprefix("Ascend ")) for card, chip, logical, name in rows
    ]


def parse_topo(text: str) -> dict[int, frozenset[int]]:
    """`info -t topo`: each card's CPUs. A 910C lists none."""
    if "CPU Affinity" not in text:
        return {}
    rows = re.findall(r"^\s*NPU([0-9]+)[ \t].*?[ \t]([0-9][0-9,-]*)\s*$", text, re.M)
    return {int(card): parse_cpus(cpus) for card, cpus in rows}


def parse_usages(text: str) -> dict[int, Usage]:
    """`info -t usages`: each chip's rates. `Chip ID` closes a block, and the keys vary by driver."""
    usages = {}
    for block, chip in re.findall(r"(.*?)Chip ID\s*:\s*([0-9]+)", text, re.S):
        values = {label.lower(): int(value) for label, value in labelled(block).items() if value.isdecimal()}
        usage = {name: values[label] for label, name in _RATES.items() if label in values}
        total = values.get("hbm capacity(mb)")
        share = values.get("hbm usage rate(%)")
        if total and share is not None:
            usage |= {"hbm_used_mb": total * share // 100, "hbm_total_mb": total}
        usages[int(chip)] = usage
    return usages


class Smi:
    """Asks npu-smi. A subcommand that fails gives an empty answer and is noted in `failures`."""

    def __init__(self) -> None:
        self.failures: list[str] = []

    def chips(self) -> list[Chip]:
        """Every chip, in logical order. Either of `info` and `info -m` is enough."""
        listed = self._ask(parse_info)
        mapped = self._ask(parse_map, "-m") or []
        numbers = {(each.card, each.chip): each.logical for each in mapped}
        if not listed:
            for chip in mapped:
                self._fill_in(chip)
        elif all((each.card, each.chip) in numbers for each in listed):
            for chip in listed:
                chip.logical = numbers[chip.card, chip.chip]
        return sorted(listed or mapped, key=lambda each: each.logical)

    def affinity(self) -> dict[int, frozenset[int]]:
        return self._ask(parse_topo, "-t", "topo", may_be_empty=True) or {}

    def board(self, chip: Chip) -> dict[str, str]:
        return self._ask(labelled, "-t", "board", "-i", chip.card) or {}

    def usage(self, chip: Chip) -> Usage:
        return (self._ask(parse_usages, "-t", "usages", "-i", chip.card) or {}).get(chip.chip, {})

    def listed_usage(self, chip: Chip) -> Usage:
        """What `info` says of the same, for a driver that refuses `usages`."""
        for each in self._ask(parse_info) or ():
            if (each.card, each.chip) == (chip.card, chip.chip):
                return {name: getattr(each, name) for name in _LISTED_USAGE if getattr(each, name) is not None}
        return {}

    def _fill_in(self, chip: Chip) -> None:
        """Add from other subcommands what `info` would have said."""
        usage = self.usage(chip)
        for name in _LISTED_USAGE:
            setattr(chip, name, usage.get(name))
        if chip.chip == 0:  # the board names its first chip's bus only
            chip.bus_id = _bus_id(self.board(chip).get("PCIe Bus Info", ""))

    def _ask(self, parse: Callable[[str], T], *words: object, may_be_empty: bool = False) -> T | None:
        command = ("npu-smi", "info", *words)
        failure = f"`{' '.join(map(str, command))}` printed nothing that could be read"
        try:
            answer = parse(ask(*command))
            if answer or may_be_empty:
                return answer
        except ToolError as error:
            failure = str(error)
        except ValueError:
            pass
        if failure not in self.failures:
            self.failures.append(failure)
        return None


def _cells(text: str) -> list[list[str]]:
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines()]


def _bus_id(text: str) -> str | None:
    return text.lower() if _BUS_ID.fullmatch(text.lower()) else None
