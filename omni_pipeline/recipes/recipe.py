"""What a model supplies to run on the shared runtime."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from omni_pipeline.backends import backend_of, check_llm
from omni_pipeline.backends.builtin.quantise import quantised
from omni_pipeline.events import Floats
from omni_pipeline.inputs import Opening
from omni_pipeline.runtime.placement import Placement
from omni_pipeline.runtime.stage import Node
from omni_pipeline.settings import Settings
from omni_pipeline.weights.gguf_file import GgufFile
from omni_pipeline.weights.model_file import ModelFile

File = TypeVar("File", bound=ModelFile)


@dataclass(frozen=True)
class Recipe:
    name: str
    nodes: list[Node]
    frame_samples: int  # the first stages get frames of exactly this length
    output_rate: int
    abilities: frozenset[str]  # docs/api.md lists them
    prepare: Callable[[Opening], Opening]  # fills in defaults, and notes what it cannot use
    decider: str  # the stage that yields each frame's Decision
    input_is_clock: bool = False  # it times its playback by the frames, so those must not outrun the work
    facts: Mapping[str, str] = field(default_factory=dict)  # for the start-up lines and the report
    make_voice: Callable[[Floats | Path], GgufFile] | None = None


def llm_to_load(file: File, settings: Settings, placement: Placement) -> File | GgufFile:
    """The file itself or its `llm_quant` copy. One that does not suit the device is refused before anything loads."""
    check_llm(file, settings, placement.device)
    if backend_of(settings, "llm") == "torch":  # which quantises as it loads
        return file
    assert isinstance(file, GgufFile)
    return quantised(file, settings.llm_quant, placement)


def describe_size(llm: ModelFile, settings: Settings) -> str:
    """Tells apart, in a report, LLMs that share a file name."""
    size = f"{llm.nbytes / 1e9:.2f} GB"
    if settings.llm_quant:
        size += ", run" if backend_of(settings, "llm") == "torch" else ""
        size += f" as {settings.llm_quant}"
    if settings.tensor_parallel > 1:
        size += f", over {settings.tensor_parallel} ranks"
    return size
