"""What an engine supplies to run on the shared runtime."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from omni_pipeline.backends.placing import place
from omni_pipeline.inputs import Opening
from omni_pipeline.runtime.stage import Node, Stage
from omni_pipeline.settings import Settings
from omni_pipeline.weights.gguf_file import GgufFile


@dataclass(frozen=True)
class Recipe:
    name: str
    nodes: list[Node]
    frame_samples: int  # the first stages get frames of exactly this length
    output_rate: int
    abilities: frozenset[str]  # docs/api.md lists them
    prepare: Callable[[Opening], Opening]  # fills in defaults, and notes what it cannot use
    decider: str  # the stage that yields each frame's Decision
    reply_open: Callable[[], bool]  # asked while the decider is idle: would more input finish a reply?
    input_is_clock: bool = False  # it times its playback by the frames, so those must not outrun the work
    facts: Mapping[str, str] = field(default_factory=dict)  # for the start-up lines and the report


class Link(NamedTuple):
    stage: Stage
    sources: tuple[str, ...] = ()
    perishable: bool = False


def wire(links: Mapping[str, Link], settings: Settings) -> list[Node]:
    """Give each stage the queue and the placement that the settings name for it."""
    placements = place(settings, links)
    return [
        Node(name, link.stage, link.sources, settings.stage(name).queue, placements[name], link.perishable)
        for name, link in links.items()
    ]


def llm_options(settings: Settings) -> tuple[int, int, bool, int, str]:
    """What a `LlamaDecoder` takes after its file and placement."""
    return settings.context, settings.gpu_layers, settings.flash_attention, settings.micro_batch, settings.kv_cache


def describe_size(llm: GgufFile, settings: Settings) -> str:
    """Tells apart, in a report, LLMs that share a file name."""
    return f"{llm.path.stat().st_size / 1e9:.2f} GB" + (f" as {settings.llm_quant}" if settings.llm_quant else "")
