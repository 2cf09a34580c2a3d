"""What nvidia-smi says of the driver and the cards: the facts that decide which CUDA builds run here."""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import dataclass

from omni_pipeline.devices.tools import ToolError, ask

Capability = tuple[int, int]  # a card's compute capability

# A driver runs every release of its own CUDA generation and of earlier ones.
_FIRST_DRIVER = {13: 580, 12: 525, 11: 450, 10: 0}


@dataclass(frozen=True)
class Gpus:
    name: str  # of the first card
    driver: str
    capabilities: tuple[Capability, ...]  # of all the cards, each once, ascending. Empty if the driver cannot say

    @property
    def cuda(self) -> int:
        """The newest CUDA generation that the driver runs."""
        major = int(self.driver.partition(".")[0])
        return next(generation for generation, first in _FIRST_DRIVER.items() if major >= first)

    def __str__(self) -> str:
        capabilities = " and ".join(f"{major}.{minor}" for major, minor in self.capabilities) or "unknown"
        return f"{self.name} (compute capability {capabilities}), driver {self.driver} (CUDA {self.cuda})"


def find_gpus() -> Gpus | None:
    """None if nvidia-smi is absent, fails or lists no card."""
    cards = re.findall(r"^(.+), ([0-9]+(?:\.[0-9]+)*)\s*$", _query("name,driver_version"), re.M)
    if not cards:
        return None
    # An old driver fails the whole query for this one field.
    found = re.findall(r"^([0-9]+)\.([0-9]+)\s*$", _query("compute_cap"), re.M)
    name, driver = cards[0]
    return Gpus(name, driver, tuple(sorted({(int(major), int(minor)) for major, minor in found})))


def _query(fields: str) -> str:
    with suppress(ToolError):
        return ask("nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader")
    return ""
