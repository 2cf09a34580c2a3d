"""The card behind a device's name: the CPUs near it, and how busy it is."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from omni_pipeline.devices.ascend.process import logical_number
from omni_pipeline.devices.ascend.smi import Chip, Smi, Usage
from omni_pipeline.devices.tools import ToolError, ask
from omni_pipeline.errors import OmniError
from omni_pipeline.runtime.placement import SYSFS, numa_nodes

_GPU_USAGE = {"utilization.gpu": "gpu_percent", "memory.used": "memory_used_mb", "memory.total": "memory_total_mb"}


@dataclass(frozen=True)
class Card:
    name: str
    near: frozenset[int] | None  # whether or not this process may use them
    usage: Callable[[], Usage]  # one reading; empty if the driver gave none


def find_card(device: str, sysfs: Path = SYSFS) -> Card | None:
    """The card that `device` names, or None if the driver's tool does not list it."""
    kind, _, index = device.partition(":")
    return _npu(int(index), sysfs) if kind == "npu" else _gpu(int(index), sysfs)


def cpus_near(chip: Chip, affinity: Callable[[], dict[int, frozenset[int]]], sysfs: Path) -> frozenset[int] | None:
    """The CPUs near a chip, by the kernel's word or else by npu-smi's."""
    return _cpus_of_bus(chip.bus_id, sysfs) or affinity().get(chip.card)


def _npu(index: int, sysfs: Path) -> Card | None:
    smi = Smi()
    try:
        chip = {each.logical: each for each in smi.chips()}[logical_number(index)]
    except (KeyError, OmniError):
        return None
    return Card(str(chip), cpus_near(chip, smi.affinity, sysfs), lambda: smi.usage(chip) or smi.listed_usage(chip))


def _gpu(index: int, sysfs: Path) -> Card | None:
    # CUDA and nvidia-smi number the cards differently, so the UUID is used where torch can give it.
    torch = sys.modules.get("torch")
    identity = f"GPU-{torch.cuda.get_device_properties(index).uuid}" if torch and torch.cuda.is_available() else index
    answer = _ask_gpu(identity, "name", "pci.bus_id")
    if len(answer) != 2:
        return None
    name, bus_id = answer
    near = _cpus_of_bus(bus_id.lower()[-12:], sysfs)  # nvidia-smi's domain has eight digits, and sysfs's four
    return Card(name, near, lambda: _gpu_usage(identity))


def _gpu_usage(identity: str | int) -> Usage:
    pairs = zip(_GPU_USAGE.values(), _ask_gpu(identity, *_GPU_USAGE), strict=False)
    return {name: int(value) for name, value in pairs if value.isdecimal()}


def _ask_gpu(identity: str | int, *names: str) -> list[str]:
    with suppress(ToolError):
        text = ask("nvidia-smi", f"--id={identity}", f"--query-gpu={','.join(names)}", "--format=csv,noheader,nounits")
        return [value.strip() for value in text.split(",")]
    return []


def _cpus_of_bus(bus_id: str | None, sysfs: Path) -> frozenset[int] | None:
    with suppress(OSError, ValueError):
        return numa_nodes(sysfs).get(int((sysfs / f"bus/pci/devices/{bus_id}/numa_node").read_text()))
    return None
