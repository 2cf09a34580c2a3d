"""The changes worth trying after a run, likeliest first. Only queues, threads and NUMA nodes ever appear here."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, zip_longest

from omni_pipeline.perf.advice import DEEP_QUEUE
from omni_pipeline.perf.analysis import Analysis
from omni_pipeline.perf.report import Record

Change = Record  # settings by dotted name

_SLIGHT_SHARE = 0.03  # of all stages' load: such a stage is not worth a trial


def candidates(analysis: Analysis, nodes: Mapping[int, frozenset[int]], cpus: int) -> list[Change]:
    """The changes to try after a run. `nodes` and `cpus` are those that this process may use."""
    stages = analysis.stages
    places = analysis.report.part("stages")
    least = _SLIGHT_SHARE * sum(stage.load for stage in stages.values())
    busy = sorted((name for name in places if stages[name].load > least), key=lambda name: -stages[name].load)
    on_cpu = {name: places[name] for name in busy if places[name]["device"] == "cpu"}
    placements = _placements(analysis.report.part("settings"), on_cpu, nodes)
    return _in_turn(_queues(places, busy), _threads(on_cpu, cpus), placements)


def _in_turn(*kinds: Iterable[Change]) -> list[Change]:
    """One change of each kind after another, so that a short budget sees every kind."""
    return [change for change in chain.from_iterable(zip_longest(*kinds)) if change]


def _queues(places: Record, busy: list[str]) -> Iterator[Change]:
    """A deep queue frees the stage before it. Lockstep can win where the two would fight over the same CPUs."""
    names = list(dict.fromkeys(name for name in ("tts", *busy) if name in places))
    yield from ({f"stages.{name}.queue": DEEP_QUEUE} for name in names if places[name]["queue"] < DEEP_QUEUE)
    yield from ({f"stages.{name}.queue": 1} for name in names if places[name]["queue"] > 1)


def _threads(on_cpu: Record, cpus: int) -> Iterator[Change]:
    if halved := {f"stages.{name}.threads": n // 2 for name, place in on_cpu.items() if (n := place["threads"]) > 1}:
        yield halved
    for name, place in on_cpu.items():
        now = place["threads"]
        most = min(len(place["cpus"]), cpus) if place["cpus"] else cpus
        for count in dict.fromkeys(min(max(count, 1), most) for count in (3 * now // 2, now // 2, 2 * now)):
            if count != now:
                yield {f"stages.{name}.threads": count}


def _placements(settings: Record, on_cpu: Record, nodes: Mapping[int, frozenset[int]]) -> list[Change]:
    if len(nodes) < 2:
        return []
    shared: list[Change] = [{"numa_node": node} for node in ("off", *nodes) if node != settings["numa_node"]]
    apart: list[Change] = [
        {f"stages.{name}.numa_node": node}
        for name in list(on_cpu)[:2]
        for node, cpus in nodes.items()
        if settings["stages"][name]["cpus"] is None and cpus != frozenset(on_cpu[name]["cpus"] or ())
    ]
    return _in_turn(apart, shared)
