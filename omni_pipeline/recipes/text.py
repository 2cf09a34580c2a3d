"""A text-only GGUF as a pipeline of one stage."""

from __future__ import annotations

from collections.abc import Iterator

from omni_pipeline.backends import backend_of
from omni_pipeline.backends.builtin.quantise import quantised
from omni_pipeline.events import INPUT_RATE
from omni_pipeline.inputs import Opening, Request
from omni_pipeline.llm.history import History
from omni_pipeline.llm.layout import plain_instruction, text_entries
from omni_pipeline.llm.prefix import PrefixCache
from omni_pipeline.llm.template import ChatTemplate, TemplateLayout
from omni_pipeline.minicpm.token2wav import OUTPUT_RATE
from omni_pipeline.recipes.recipe import Link, Recipe, describe_size, llm_options, wire
from omni_pipeline.runtime.placement import Placement
from omni_pipeline.runtime.stage import Stage
from omni_pipeline.settings import Settings
from omni_pipeline.weights.gguf_file import GgufFile


class TextStage(Stage):
    def __init__(self, file: GgufFile, template: ChatTemplate, settings: Settings) -> None:
        self._file, self._template, self._settings = file, template, settings

    def open(self, placement: Placement) -> None:
        from omni_pipeline.backends.builtin.llama_text import TextLlama

        self.model = TextLlama(self._file, placement, *llm_options(self._settings))

    def warm_up(self) -> None:
        self.model.feed(self.model.embed([0]))
        self._cache = PrefixCache(self.model)

    def process(self, item: Opening | Request) -> Iterator[object]:
        with self._cache.cleared_on_failure():
            if isinstance(item, Opening):
                self._history = History(
                    self._cache, TemplateLayout(self.model, self._template, plain_instruction(item))
                )
            else:
                yield from self._history.answer(item, text_entries(item))

    def close(self) -> None:
        if hasattr(self, "model"):
            self.model.close()


def text_recipe(file: GgufFile, settings: Settings) -> Recipe:
    if backend_of(settings, "llm") != "builtin":
        raise file.error("a text-only model, which runs on the builtin backend only")
    if given := [name for name in ("ref_audio", "voice") if getattr(settings, name)]:
        raise file.error(f"a text-only model, which has no use for {' and '.join(given)}")
    template, loaded = ChatTemplate(file), quantised(file, settings)
    return Recipe(
        name="text",
        nodes=wire({"llm": Link(TextStage(loaded, template, settings))}, settings),
        frame_samples=INPUT_RATE,
        output_rate=OUTPUT_RATE,
        abilities=frozenset(["thinking"] * template.thinks),
        prepare=lambda opening: opening.without_voices("a text-only model"),
        decider="llm",
        reply_open=lambda: False,
        facts={
            "model": str(file.path),
            "architecture": str(file.meta.get("general.architecture")),
            "llm size": describe_size(loaded, settings),
            "limits": "text chat only",
        },
    )
