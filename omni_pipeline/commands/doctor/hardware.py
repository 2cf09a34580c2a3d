"""The host and its NPUs, as the system's own tools describe them."""

from __future__ import annotations

import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from functools import cache
from pathlib import Path

from omni_pipeline.commands.doctor.finding import Finding, error, ok, warning
from omni_pipeline.devices.ascend.process import VISIBLE, logical_number
from omni_pipeline.devices.ascend.smi import Chip, Smi
from omni_pipeline.devices.cards import cpus_near
from omni_pipeline.devices.choice import is_fitted
from omni_pipeline.devices.tools import ToolError, ask, labelled
from omni_pipeline.errors import OmniError
from omni_pipeline.recorder.host import describe_host
from omni_pipeline.runtime.placement import allowed_cpus, cpu_quota, format_cpus, numa_nodes

_FAMILIES = {"0xd802": "a 910B", "0xd803": "a 910C"}  # by PCI device
_DRIVER = "install the driver; give a container /dev/davinci*, the other Ascend device nodes, the driver and npu-smi"


class Hardware:
    def __init__(self, sysfs: Path) -> None:
        self._sysfs = sysfs
        self._smi = Smi()
        self.chips = self._smi.chips() if shutil.which("npu-smi") else []
        affinity = cache(self._smi.affinity)
        self._near = {chip.logical: cpus_near(chip, affinity, sysfs) or frozenset() for chip in self.chips}

    def fitted_kind(self) -> str | None:
        """The kind of card that the host has, usable or not."""
        if self.chips or self._smi.failures:
            return "npu"
        return "cuda" if is_fitted("cuda") else None

    def devices(self) -> Iterator[dict[str, object]]:
        """Each chip's record for the JSON. `cpus` are those of `near_cpus` that this process may use."""
        for chip in self.chips:
            near = self._near[chip.logical]
            yield asdict(chip) | {"cpus": sorted(near & allowed_cpus()) or None, "near_cpus": sorted(near) or None}

    def table(self) -> Iterator[str]:
        row = "{:<9}{:<6}{:<6}{:11}{:8}{:14}{:15}{}".format
        if self.chips:
            yield row("logical", "card", "chip", "name", "health", "bus", "HBM MB", "near CPUs")
        for chip in self.chips:
            memory = chip.hbm_total_mb and f"{chip.hbm_used_mb}/{chip.hbm_total_mb}"
            known = chip.health, chip.bus_id, memory, format_cpus(self._near[chip.logical])
            yield row(chip.logical, chip.card, chip.chip, chip.name, *(each or "-" for each in known))

    def check_host(self) -> Iterator[Finding]:
        name = describe_host()["processor"]
        with suppress(ToolError):
            name = labelled(ask("lscpu")).get("Model name") or name  # the only source of a Kunpeng's name
        nodes = len(numa_nodes(self._sysfs)) or 1
        allowed = allowed_cpus()
        yield ok("host", f"{name}, {nodes} NUMA node(s); this process may use CPUs {format_cpus(allowed)}")
        quota = cpu_quota(self._sysfs)
        if quota and quota < min(len(allowed), 16):
            yield warning("host", f"the container may keep only {quota} CPU(s) busy", "raise its limit (docker --cpus)")

    def check_npu(self, index: int) -> Iterator[Finding]:
        if not self.chips:
            yield error("driver", "; ".join(self._smi.failures) or "npu-smi is not on PATH", _DRIVER)
            return
        try:
            logical = logical_number(index)
            chips = {chip.logical: chip for chip in self.chips}
            if logical not in chips:
                raise OmniError(f"npu:{index} is logical device {logical}, and npu-smi lists {format_cpus(chips)}")
        except OmniError as fault:
            yield error("device", str(fault), f"{VISIBLE} and npu:N count from 0, whatever the cards' numbers")
        else:
            yield from self._check_chip(index, chips[logical])
        for failure in self._smi.failures:
            yield warning("npu-smi", failure, "the rest was read without it; a container may need /usr/local/dcmi")

    def _check_chip(self, index: int, chip: Chip) -> Iterator[Finding]:
        board = self._smi.board(chip)
        usage = self._smi.usage(chip)
        if "Software Version" in board:
            family = _FAMILIES.get(board.get("PCI Device ID", "").lower(), "a card")
            yield ok("driver", f"{board['Software Version']}, firmware {board.get('Firmware Version')}, on {family}")
        yield ok("device", f"npu:{index} is {chip}")
        if "910" not in chip.name:
            yield error("device", f"a {chip.name} is not supported", "use a 910B or a 910C, or --device cpu")
        if chip.health not in ("OK", None):
            yield warning("device", f"its health is {chip.health}", f"see `npu-smi info -t health -i {chip.card}`")
        busy = max(usage.get("aicore_percent", 0), usage.get("npu_percent", 0))
        if chip.processes or busy:
            users = ", ".join(chip.processes) or f"{busy} % busy"
            yield warning("device", f"it is in use: {users}", "stop that work, or choose another with --device npu:N")
