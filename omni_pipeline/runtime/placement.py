"""Where a stage runs: its device, its thread count and its CPUs."""

from __future__ import annotations

import ctypes
import os
import platform
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

SYSFS = Path("/sys")
_MAX_CPU = 8191  # the kernel's own limit
_SET_MEMPOLICY = {"x86_64": 238, "aarch64": 237}  # system call numbers: glibc has no wrapper
_MPOL_PREFERRED = 1


@dataclass(frozen=True)
class Placement:
    device: str = "cpu"  # "cpu", "cuda:N" or "npu:N"
    threads: int = 1
    cpus: frozenset[int] | None = None  # None leaves the thread unpinned
    node: int | None = None  # the NUMA node that holds all of `cpus`, if one does
    reason: str = ""  # for the start-up lines: why the stages are where they are

    def pin(self) -> None:
        """Pin the calling thread and its new memory. Pools that it starts later inherit both."""
        if self.cpus is not None:
            os.sched_setaffinity(0, self.cpus)
        if self.node is not None:
            _prefer_memory_of(self.node)

    def __str__(self) -> str:
        pinned = "" if self.cpus is None else f" on CPUs {format_cpus(self.cpus)}"
        return f"{self.device} x{self.threads}{pinned}"


def _prefer_memory_of(node: int) -> None:
    """Put the thread's new memory on `node`. Where a container forbids that, first touch does nearly as well."""
    if number := _SET_MEMPOLICY.get(platform.machine()):
        mask = (ctypes.c_ulong * (node // 64 + 1))()
        mask[node // 64] = 1 << node % 64
        ctypes.CDLL(None).syscall(number, _MPOL_PREFERRED, mask, ctypes.c_ulong(64 * len(mask) + 1))


def allowed_cpus() -> frozenset[int]:
    if hasattr(os, "sched_getaffinity"):
        return frozenset(os.sched_getaffinity(0))
    return frozenset(range(os.cpu_count() or 1))


def cpu_quota(sysfs: Path = SYSFS) -> int | None:
    """The whole CPUs that a container may keep busy, which can be far fewer than it sees."""
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):  # without a limit, the first word is `max` or -1
            text = " ".join((sysfs / "fs/cgroup" / name).read_text() for name in files)
            quota, period = map(int, text.split())
            if quota > 0:
                return max(1, quota // period)
    return None


def parse_cpus(text: str) -> frozenset[int]:
    """Read the kernel's list form, such as `0-3,8`."""
    cpus: set[int] = set()
    for part in text.split(","):
        bounds = [int(bound) for bound in part.split("-")] if re.fullmatch(r"\s*[0-9]+(-[0-9]+)?\s*", part) else []
        if not bounds or not bounds[0] <= bounds[-1] <= _MAX_CPU:
            raise ValueError("should be a CPU list such as 0-3,8")
        cpus.update(range(bounds[0], bounds[-1] + 1))
    return frozenset(cpus)


def format_cpus(cpus: Iterable[int]) -> str:
    """Write the kernel's list form."""
    chosen = set(cpus)
    firsts = sorted(cpu for cpu in chosen if cpu - 1 not in chosen)
    lasts = sorted(cpu for cpu in chosen if cpu + 1 not in chosen)
    runs = zip(firsts, lasts, strict=True)
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)


def numa_nodes(sysfs: Path = SYSFS) -> dict[int, frozenset[int]]:
    """Each node's CPUs. Nodes that hold only memory are left out."""
    lists = {int(path.parent.name[4:]): path.read_text() for path in sysfs.glob("devices/system/node/node*/cpulist")}
    return {node: parse_cpus(text) for node, text in sorted(lists.items()) if text.strip()}
