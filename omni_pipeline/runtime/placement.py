"""Where a stage runs: its device, its thread count and its CPUs."""

from __future__ import annotations

import ctypes
import os
import platform
import re
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from omni_pipeline.errors import OmniError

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
    """A container may forbid the call. Memory then lands where it is first touched, which does nearly as well."""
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
        try:
            quota, period = map(int, " ".join((sysfs / "fs/cgroup" / name).read_text() for name in files).split())
        except (OSError, ValueError):
            continue
        if quota > 0:
            return max(1, quota // period)
    return None


def parse_cpus(text: str) -> frozenset[int]:
    """Read the kernel's list form, such as `0-3,8`."""
    cpus: set[int] = set()
    for part in text.split(","):
        match = re.fullmatch(r"\s*([0-9]+)(?:-([0-9]+))?\s*", part)
        first, last = (int(match[1]), int(match[2] or match[1])) if match else (1, 0)
        if not first <= last <= _MAX_CPU:
            raise ValueError("should be a CPU list such as 0-3,8")
        cpus.update(range(first, last + 1))
    return frozenset(cpus)


def format_cpus(cpus: Iterable[int]) -> str:
    runs = ([cpu for _, cpu in run] for _, run in groupby(enumerate(sorted(cpus)), lambda pair: pair[1] - pair[0]))
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def numa_nodes(sysfs: Path = SYSFS) -> dict[int, frozenset[int]]:
    """Each node's CPUs. Nodes that hold only memory are left out."""
    lists = {int(path.parent.name[4:]): path.read_text() for path in sysfs.glob("devices/system/node/node*/cpulist")}
    return {node: parse_cpus(text) for node, text in sorted(lists.items()) if text.strip()}


def node_of(cpus: frozenset[int] | None, sysfs: Path = SYSFS) -> int | None:
    return next((node for node, own in numa_nodes(sysfs).items() if cpus and cpus <= own), None)


def node_cpus(node: int, sysfs: Path = SYSFS) -> frozenset[int]:
    """The CPUs of a node that this process may use."""
    nodes, allowed = numa_nodes(sysfs), allowed_cpus()
    if node not in nodes:
        raise OmniError(f"this host has no NUMA node {node} with CPUs (it has: {format_cpus(nodes) or 'none'})")
    if not nodes[node] & allowed:
        raise OmniError(f"NUMA node {node} has none of the CPUs that this process may use ({format_cpus(allowed)})")
    return nodes[node] & allowed
