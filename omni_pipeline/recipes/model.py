"""A model as the settings ask for it, before anything loads: which stages it runs, and how they are wired."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import ClassVar

from omni_pipeline.backends.placing import place
from omni_pipeline.recipes.recipe import Recipe
from omni_pipeline.runtime.placement import Placement
from omni_pipeline.runtime.stage import Module, Node
from omni_pipeline.settings import Settings

SPEECH_STAGES = ("tts", "flow", "vocoder")


class Model(ABC):
    """`find_model` makes one. Whatever loads, checks or describes a model asks this, so that all mean the same."""

    name: ClassVar[str]
    sources: ClassVar[Mapping[str, tuple[str, ...]]]  # every stage that it can run, in order, and those that feed it

    def __init__(self, settings: Settings) -> None:
        self.settings = settings  # with this model's own defaults filled in
        left_out: list[str] = []
        if not settings.vision:
            left_out.append("vpm")
        if not settings.speech:
            left_out += SPEECH_STAGES
        self.stages = [name for name in self.sources if name not in left_out]  # those that run

    @cached_property
    def placements(self) -> dict[str, Placement]:
        return place(self.settings, self.stages)

    @abstractmethod
    def check(self) -> None:
        """Refuse a missing, damaged or mismatched file now, not after gigabytes of others have loaded."""

    @abstractmethod
    def recipe(self) -> Recipe:
        """This may download or convert files. The weights load when an engine opens it."""

    def _wire(self, modules: Mapping[str, Callable[[Placement], Module]]) -> list[Node]:
        """Give each stage that runs its sources, its queue and its placement."""
        return [
            Node(
                name,
                modules[name],
                sources=tuple(source for source in self.sources[name] if source in self.stages),
                queue=self.settings.stage(name).queue,
                placement=self.placements[name],
                perishable=name in SPEECH_STAGES,
            )
            for name in self.stages
        ]
