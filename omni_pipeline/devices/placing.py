"""Shares out the host's CPUs among the stages."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from omni_pipeline.devices.cards import find_card
from omni_pipeline.errors import OmniError
from omni_pipeline.runtime.placement import Placement, allowed_cpus, cpu_quota, format_cpus, numa_nodes, parse_cpus
from omni_pipeline.settings import Settings, StageSettings

Cpus = frozenset[int]

# The matrices of one frame are small: beyond this, threads add more waiting than arithmetic.
_MOST_DEFAULT_THREADS = 16
# As reported from a Kunpeng 920: 24 pinned threads beat 16, and 32 were erratic.
_MOST_THREADS_BESIDE_A_CARD = 24
_PITCH_THREADS = 4  # a vocoder on a device still predicts pitch on the CPU


def device_asked(settings: Settings, stage: str) -> str:
    own = settings.stage(stage).device
    if own in ("gpu", "gpu:0", "npu") and settings.device.startswith("npu"):
        return settings.device  # the process sees that NPU alone, and llama.cpp-omni's scripts call it gpu:0
    default = "cpu" if stage == "vocoder" else settings.device
    return own or default


def arrange(settings: Settings, devices: Mapping[str, str], sysfs: Path) -> dict[str, Placement]:
    """Share out the CPUs among stages whose devices are known."""
    cards = [device for device in (devices.get("llm", "cpu"), *devices.values()) if device != "cpu"]
    shared, reason = _shared_cpus(settings, cards[0] if cards else "cpu", sysfs)
    own = {name: _own_cpus(name, settings.stage(name), sysfs) for name in devices}
    listed = {name for name in devices if settings.stage(name).cpus}
    layers = {"llm": settings.gpu_layers, "tts": settings.tts_gpu_layers}
    # These only launch device work. A decoder with some of its layers left on the CPU does more.
    launchers = {name for name, device in devices.items() if device != "cpu" and _all_layers(layers.get(name, -1))}
    kept: Cpus = frozenset()
    if shared and launchers and len(launchers) < len(devices):
        free = sorted(shared.difference(*(own[name] or () for name in listed)), reverse=True)
        # One each, and one for torch_npu's own launching thread, within a quarter of the node.
        kept = frozenset(free[: min(len(launchers) + 1, max(len(shared) // 4, 1))])

    placements = {}
    for name, device in devices.items():
        cpus = own[name] or shared
        most = _MOST_DEFAULT_THREADS
        if name in launchers:
            most = _PITCH_THREADS if name == "vocoder" else 1
            if len(kept) >= len(launchers) and not own[name]:
                cpus = kept
        elif cpus and launchers:
            most = _MOST_THREADS_BESIDE_A_CARD
            if name not in listed and cpus - kept:
                cpus -= kept
        usable = min(len(cpus or allowed_cpus()), cpu_quota(sysfs) or most, most)
        threads = settings.stage(name).threads or settings.threads or usable
        placements[name] = Placement(device, threads, cpus, node_of(cpus, sysfs), reason)
    return placements


def node_of(cpus: Cpus | None, sysfs: Path) -> int | None:
    return next((node for node, own in numa_nodes(sysfs).items() if cpus and cpus <= own), None)


def _node_cpus(node: int, sysfs: Path) -> Cpus:
    """The CPUs of a node that this process may use."""
    nodes = numa_nodes(sysfs)
    allowed = allowed_cpus()
    if node not in nodes:
        raise OmniError(f"this host has no NUMA node {node} with CPUs (it has: {format_cpus(nodes) or 'none'})")
    if not nodes[node] & allowed:
        raise OmniError(f"NUMA node {node} has none of the CPUs that this process may use ({format_cpus(allowed)})")
    return nodes[node] & allowed


def _all_layers(count: int) -> bool:
    return count < 0 or count >= 99  # llama.cpp's users write 99 for all


def _own_cpus(name: str, stage: StageSettings, sysfs: Path) -> Cpus | None:
    if stage.cpus is None:
        return None if stage.numa_node is None else _node_cpus(stage.numa_node, sysfs)
    cpus = parse_cpus(stage.cpus)
    allowed = allowed_cpus()
    if not cpus <= allowed:
        raise OmniError(f"stages.{name}.cpus is {stage.cpus}, but this process may only use {format_cpus(allowed)}")
    return cpus


def _shared_cpus(settings: Settings, device: str, sysfs: Path) -> tuple[Cpus | None, str]:
    """The CPUs of the stages that name none, and the reason for them."""
    if isinstance(settings.numa_node, int):
        return _node_cpus(settings.numa_node, sysfs), f"NUMA node {settings.numa_node}, as asked"
    nodes = numa_nodes(sysfs)
    if settings.numa_node == "off" or len(nodes) == 1:
        return None, ""
    if device != "cpu":
        return _cpus_by_card(device, sysfs)
    usable = {node: cpus & allowed_cpus() for node, cpus in nodes.items() if cpus & allowed_cpus()}
    if len(usable) < 2:
        return None, ""
    node = max(usable, key=lambda each: len(usable[each]))
    return usable[node], f"NUMA node {node}, which has the most usable CPUs"


def _cpus_by_card(device: str, sysfs: Path) -> tuple[Cpus | None, str]:
    card = find_card(device, sysfs)
    allowed = allowed_cpus()
    if card is None or card.near is None:
        return None, f"not pinned, because the node of {device} is unknown (--numa-node names one)"
    where = f"{device} ({card.name}) is near CPUs {format_cpus(card.near)}"
    if not card.near & allowed:
        return None, f"not pinned, because {where} and this process may only use {format_cpus(allowed)}"
    node = node_of(card.near, sysfs)
    return card.near & allowed, where if node is None else f"NUMA node {node}, because {where}"
