"""Turns the placement settings into a checked `Placement` for each stage."""

from __future__ import annotations

from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path

from omni_pipeline.errors import OmniError
from omni_pipeline.runtime.placement import (
    SYSFS,
    Placement,
    allowed_cpus,
    cpu_quota,
    format_cpus,
    node_cpus,
    numa_nodes,
    parse_cpus,
)
from omni_pipeline.settings import Settings, StageSettings

# The matrices of one frame are small: beyond this, threads add more waiting than arithmetic.
_MOST_DEFAULT_THREADS = 16


def place(settings: Settings, stages: Iterable[str], sysfs: Path = SYSFS) -> dict[str, Placement]:
    main_device = resolve_device(settings.device)
    shared_cpus = _shared_cpus(settings, sysfs)
    placements = {}
    for name in stages:
        stage = settings.stage(name)
        default_device = "cpu" if name == "vocoder" else main_device
        device = resolve_device(stage.device) if stage.device else default_device
        cpus = _own_cpus(name, stage, sysfs) or shared_cpus
        usable = min(len(cpus or allowed_cpus()), cpu_quota(sysfs) or _MOST_DEFAULT_THREADS, _MOST_DEFAULT_THREADS)
        placements[name] = Placement(device, stage.threads or settings.threads or usable, cpus)
    return placements


def resolve_device(name: str) -> str:
    """`cpu`, `cuda:N` or `npu:N` for a device that exists. Only `auto` may end on the CPU unasked."""
    kind, _, index = name.partition(":")
    if kind == "cpu":
        return kind
    counts = {each: _count(each) for each in (("npu", "cuda") if kind in ("auto", "gpu") else (kind,))}
    found = next((each for each, count in counts.items() if count), None)
    if found is None:
        if kind == "auto":
            return "cpu"
        raise OmniError(f"device {name}: {'; '.join(map(_what_is_missing, counts))}. To use the CPU, ask for cpu")
    if int(index or 0) >= counts[found]:
        raise OmniError(f"device {name}: this process sees {counts[found]} {found} device(s), numbered from 0")
    return f"{found}:{int(index or 0)}"


def _count(kind: str) -> int:
    import torch

    if kind == "npu":
        if not find_spec("torch_npu"):
            return 0
        import torch_npu  # noqa: F401 - adds torch.npu
    module = getattr(torch, kind)
    return int(module.device_count()) if module.is_available() else 0


def _what_is_missing(kind: str) -> str:
    import torch

    if kind == "npu":
        return "torch_npu sees no NPU" if find_spec("torch_npu") else "torch-npu is not installed"
    return "torch sees no CUDA device" if torch.version.cuda else "this torch was built without CUDA"


def _own_cpus(name: str, stage: StageSettings, sysfs: Path) -> frozenset[int] | None:
    if stage.cpus is None:
        return None if stage.numa_node is None else node_cpus(stage.numa_node, sysfs)
    cpus, allowed = parse_cpus(stage.cpus), allowed_cpus()
    if not cpus <= allowed:
        raise OmniError(f"stages.{name}.cpus is {stage.cpus}, but this process may only use {format_cpus(allowed)}")
    return cpus


def _shared_cpus(settings: Settings, sysfs: Path) -> frozenset[int] | None:
    if isinstance(settings.numa_node, int):
        return node_cpus(settings.numa_node, sysfs)
    usable = [cpus & allowed_cpus() for cpus in numa_nodes(sysfs).values() if cpus & allowed_cpus()]
    return max(usable, key=len) if settings.numa_node == "auto" and len(usable) > 1 else None
