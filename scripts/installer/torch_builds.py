"""The builds of torch: which one a version names, which cards it runs on, and finding the best one that is offered."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from omni_pipeline.devices.nvidia import Capability
from scripts.installer.host import Host

Number = tuple[int, ...]
Offered = Callable[[str, str | None], list[str]]  # a package's versions on a page of links, or in pip's own sources

# Each CUDA build's oldest and newest cards, from PyTorch's release notes. Where its releases differ, what all share.
CUDA_CARDS: dict[str, tuple[Capability, Capability]] = {
    "cu130": ((7, 5), (12, 9)),
    "cu128": ((7, 5), (12, 9)),
    "cu126": ((5, 0), (9, 0)),
    "cu124": ((5, 0), (9, 0)),
    "cu118": ((5, 0), (9, 0)),
}
# A version without a suffix is PyPI's. This is the build that it is, from each release on.
_UNMARKED = {
    "x86_64": {(2, 11): "cu130", (2, 8): "cu128", (2, 7): "cu126", (2, 6): "cu124"},
    "aarch64": {(2, 11): "cu130", (2, 6): "cpu"},
}
_OLDEST = (2, 6)  # as in pyproject.toml


@dataclass(frozen=True)
class Torch:
    version: str  # in full, such as 2.13.0+cpu
    number: Number
    build: str  # cpu, cu128 and so on
    page: str | None = None  # where in PyTorch's index it is; None if pip finds it unaided


def identify(version: str, host: Host, page: str | None = None) -> Torch | None:
    """None for a pre-release, or one that is too old for this project."""
    found = re.fullmatch(r"([0-9]+)\.([0-9]+)\.([0-9]+)(?:\+(.+))?", version)
    if not found:
        return None
    number = int(found[1]), int(found[2]), int(found[3])
    if number < _OLDEST:
        return None
    unmarked = _UNMARKED.get(host.processor, {}) if host.system == "Linux" else {}
    build = found[4] or next((build for first, build in unmarked.items() if number >= first), "cpu")
    return Torch(version, number, build, page)


def cuda_builds(generation: int, capabilities: Sequence[Capability]) -> list[str]:
    """The builds that run on a driver of that CUDA generation and on every one of those cards, newest first."""
    return [
        build
        for build, (oldest, newest) in CUDA_CARDS.items()
        if int(build[2:4]) <= generation and all(oldest <= each <= newest for each in capabilities)
    ]


@dataclass(frozen=True)
class Sources:
    host: Host
    offered: Offered
    torch_index: str  # empty: pip's own sources alone

    def own(self) -> list[Torch]:
        return self._list(None)

    def best(self, builds: Sequence[str], rank: Callable[[Number], int | None]) -> Torch | None:
        """The torch of one of `builds` with the lowest rank. A rank of None rules a number out, and 0 ends the search.

        PyTorch's index is slow or shut off for many, so it is asked only while it could have something better.
        """
        ranked: list[tuple[int, Torch]] = []
        pages = [f"{self.torch_index}/{build}/torch/" for build in builds] if self.torch_index else []
        for page in (None, *pages):
            for torch in self._list(page):
                place = rank(torch.number)
                if torch.build in builds and place is not None:
                    ranked.append((place, torch))
            if any(place == 0 for place, _ in ranked):
                break
        if not ranked:
            return None
        return min(ranked, key=lambda each: each[0])[1]  # of equals, the first: pip's own, and the newest patch

    def _list(self, page: str | None) -> list[Torch]:
        found = (identify(version, self.host, page) for version in self.offered("torch", page))
        return sorted(filter(None, found), key=lambda torch: torch.number, reverse=True)
