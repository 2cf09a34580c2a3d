"""Which card or CPUs each replica gets. Plain arithmetic, with no Ray in it."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from omni_pipeline.errors import OmniError
from omni_pipeline.runtime.placement import SYSFS, allowed_cpus, cpu_quota, numa_nodes
from omni_pipeline.settings import Settings
from omni_pipeline.settings.loading import flatten

_CARDS = {"npu": ("NPU",), "cuda": ("GPU",), "gpu": ("NPU", "GPU"), "auto": ("NPU", "GPU")}  # Ray's resources


@dataclass(frozen=True)
class Allotment:
    """A card, which Ray picks and shows to the replica alone, or a share of one machine's CPUs."""

    card: str | None = None
    machine: str | None = None  # its address
    rank: int = 0
    sharers: int = 1


def check_free(settings: Settings) -> None:
    """Refuse what would put every replica in the same place."""
    for name, value in flatten(settings.model_dump(exclude_none=True)):
        key = name.rpartition(".")[2]
        if key == "device" and int(str(value).partition(":")[2] or 0):
            choose = "ASCEND_RT_VISIBLE_DEVICES or CUDA_VISIBLE_DEVICES chooses among the cards"
            raise OmniError(f"{name} is {value}, but each replica gets a card of its own; {choose}")
        if key == "cpus" or (key == "numa_node" and isinstance(value, int)):
            raise OmniError(f"{name} is {value}, but each replica gets CPUs of its own; taskset narrows the choice")


def allot(settings: Settings, count: int, machines: Sequence[tuple[str, Mapping[str, float]]]) -> list[Allotment]:
    """A place for each replica. `machines` has each one's address and Ray resources."""
    devices = [str(value) for name, value in flatten(settings.model_dump(exclude_none=True)) if name.endswith("device")]
    named = [device.partition(":")[0] for device in devices if device not in ("auto", "cpu")]
    kinds = _CARDS.get(named[0] if named else settings.device, ())
    for card in kinds:
        if cards := int(sum(resources.get(card, 0) for _, resources in machines)):
            if cards < count:
                raise OmniError(f"--replicas {count} needs a card for each, and Ray has {cards} {card}(s)")
            return [Allotment(card)] * count
    if named:
        raise OmniError(f"device {named[0]}: Ray has no {' and no '.join(kinds)}")
    # A head that is not meant to do work is started with no CPUs.
    addresses = sorted({address for address, resources in machines if resources.get("CPU")})
    if not addresses:
        raise OmniError("no machine of this Ray cluster has CPUs")
    chosen = [addresses[number % len(addresses)] for number in range(count)]
    return [
        Allotment(None, each, chosen[:number].count(each), chosen.count(each)) for number, each in enumerate(chosen)
    ]


def share(allotment: Allotment, sysfs: Path = SYSFS) -> tuple[int | None, frozenset[int]]:
    """A NUMA node and its CPUs. Replicas that outnumber the nodes divide them."""
    allowed = allowed_cpus()
    nodes = [(node, cpus & allowed) for node, cpus in numa_nodes(sysfs).items() if cpus & allowed]
    place, index = divmod(allotment.rank, len(nodes) or 1)
    node, usable = nodes[index] if nodes else (None, allowed)
    cpus = sorted(usable)
    parts = len(range(index, allotment.sharers, len(nodes) or 1))
    first = place * len(cpus) // parts
    end = (place + 1) * len(cpus) // parts
    return node, frozenset(cpus[first : max(end, first + 1)])


def settle_in(allotment: Allotment, settings: Settings) -> Settings:
    """Bind this process. Beside a card, the engine's own placement finds the CPUs that are near it."""
    if allotment.card or settings.numa_node == "off":
        return settings
    node, cpus = share(allotment)
    for thread in psutil.Process().threads():
        with suppress(ProcessLookupError):
            os.sched_setaffinity(thread.id, cpus)
    if not settings.threads and (quota := cpu_quota()) and quota < len(cpus) * allotment.sharers:
        settings = settings.changed({"threads": max(quota // allotment.sharers, 1)})
    return settings if node is None else settings.changed({"numa_node": node})
