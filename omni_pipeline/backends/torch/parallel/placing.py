"""Where each rank runs."""

from __future__ import annotations

import os
from pathlib import Path

import numpy as np

from omni_pipeline.devices.cards import find_card
from omni_pipeline.devices.placing import node_of
from omni_pipeline.errors import OmniError
from omni_pipeline.runtime.placement import SYSFS, Placement, cpu_quota, format_cpus, numa_nodes
from omni_pipeline.settings import Settings

_MOST_DEFAULT_THREADS = 32  # a node of a Kunpeng 920


def place_ranks(settings: Settings, stage: Placement, sysfs: Path = SYSFS) -> list[Placement]:
    """On the stage's card and those after it; or on the CPUs, in parts that share no NUMA node if there are enough."""
    ranks, own = settings.tensor_parallel, settings.stage("llm")
    allowed = frozenset(os.sched_getaffinity(os.getpid()))  # the calling thread is already pinned to the stage's
    chosen = own.cpus is not None or own.numa_node is not None or isinstance(settings.numa_node, int)
    if stage.device != "cpu":
        kind, _, first = stage.device.partition(":")
        devices = [f"{kind}:{int(first) + rank}" for rank in range(ranks)]
        if chosen or settings.numa_node == "off":
            return [Placement(device, stage.threads, stage.cpus, stage.node) for device in devices]
        near = [_near_card(device, allowed, sysfs) for device in devices]
        return [Placement(each, 1, cpus, node_of(cpus, sysfs)) for each, cpus in zip(devices, near, strict=True)]

    usable = stage.cpus if chosen and stage.cpus else allowed
    if len(usable) < ranks:
        raise OmniError(f"tensor_parallel is {ranks}, but the LLM has only the CPUs {format_cpus(usable)}")
    nodes = (
        [] if settings.numa_node == "off" else [cpus & usable for cpus in numa_nodes(sysfs).values() if cpus & usable]
    )
    most = min(_MOST_DEFAULT_THREADS, max((cpu_quota(sysfs) or len(usable)) // ranks, 1))
    return [
        Placement("cpu", own.threads or settings.threads or min(len(cpus), most), cpus, node_of(cpus, sysfs))
        for cpus in _divide(nodes or [usable], ranks)
    ]


def _near_card(device: str, allowed: frozenset[int], sysfs: Path) -> frozenset[int]:
    card = find_card(device, sysfs)
    if card and card.near and card.near & allowed:
        return card.near & allowed
    return allowed


def _divide(nodes: list[frozenset[int]], ranks: int) -> list[frozenset[int]]:
    if len(nodes) >= ranks:  # spaced evenly, since neighbouring nodes share a socket
        return [nodes[rank * len(nodes) // ranks] for rank in range(ranks)]
    in_order = [cpu for node in nodes for cpu in sorted(node)]
    return [frozenset(part.tolist()) for part in np.array_split(in_order, ranks)]
