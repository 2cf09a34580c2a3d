"""A text-only model, from a GGUF file or a Hugging Face folder, as a pipeline of one stage."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial
from typing import ClassVar

from omni_pipeline.backends import backend_of, own_backend
from omni_pipeline.backends.builtin import BuiltinBackend
from omni_pipeline.errors import OmniError
from omni_pipeline.events import INPUT_RATE
from omni_pipeline.inputs import Opening, Request
from omni_pipeline.llm.history import History
from omni_pipeline.llm.layout import THINK, Layout, plain_instruction, text_entries
from omni_pipeline.llm.module import LanguageModule
from omni_pipeline.llm.prefix import PrefixCache
from omni_pipeline.llm.template import ChatTemplate
from omni_pipeline.llm.template_layout import TemplateLayout
from omni_pipeline.minicpm.token2wav import OUTPUT_RATE
from omni_pipeline.recipes.model import Model
from omni_pipeline.recipes.recipe import Recipe, describe_size, llm_to_load
from omni_pipeline.runtime.placement import Placement
from omni_pipeline.runtime.stage import Stage
from omni_pipeline.settings import Settings
from omni_pipeline.weights.hf_folder import HfFolder
from omni_pipeline.weights.model_file import ModelFile


class TextModel(Model):
    name = "text"
    sources: ClassVar[Mapping[str, tuple[str, ...]]] = {"llm": ()}

    def __init__(self, settings: Settings, file: ModelFile) -> None:
        if isinstance(file, HfFolder) and "backend" not in settings.model_fields_set:
            settings = settings.changed({"backend": "torch"})
        super().__init__(settings.changed({"vision": False, "speech": False}))
        self.file = file

    def not_minicpm(self) -> OmniError:
        return self.file.error("a text-only model, not MiniCPM-o 4.5's LLM; `omni-pipeline serve` chats with it")

    def check(self) -> None:
        backend = backend_of(self.settings, "llm")
        if isinstance(self.file, HfFolder) and backend != "torch":
            raise self.file.error(f"a Hugging Face folder, which runs on --backend torch and not on {backend}")
        if backend == "omni":
            raise self.file.error("a text-only model, which runs on the builtin and torch backends only")
        if given := [name for name in ("ref_audio", "voice") if getattr(self.settings, name)]:
            raise self.file.error(f"a text-only model, which has no use for {' and '.join(given)}")

    def recipe(self) -> Recipe:
        self.check()
        template = ChatTemplate(self.file)
        loaded = llm_to_load(self.file, self.settings, self.placements["llm"])
        return Recipe(
            name=self.name,
            nodes=self._wire({"llm": partial(TextModule, own_backend(self.settings, "llm"), loaded, template)}),
            frame_samples=INPUT_RATE,
            output_rate=OUTPUT_RATE,
            abilities=frozenset({"thinking"} if template.mentions(THINK) else ()),
            prepare=lambda opening: opening.noting_unused("a text-only model"),
            decider="llm",
            facts={
                "backend": backend_of(self.settings, "llm"),
                "model": str(self.file.path),
                "architecture": str(self.file.meta.get("general.architecture")),
                "llm size": describe_size(loaded, self.settings),
                "limits": "text chat only",
            },
        )


class TextModule(LanguageModule):
    def __init__(self, backend: BuiltinBackend, file: ModelFile, template: ChatTemplate, placement: Placement) -> None:
        self._template = template
        decoder, self.tokenizer = backend.llm(file, placement, tokens_only=True)
        super().__init__(decoder)

    def new_stage(self, opening: Opening, seat: int) -> Stage:
        return TextStage(self.caches[seat], TemplateLayout(self.tokenizer, self._template, plain_instruction(opening)))


class TextStage(Stage):
    def __init__(self, cache: PrefixCache, layout: Layout) -> None:
        self._history = History(cache, layout)

    def count_positions(self, item: Request, before: int) -> int:
        return self._history.count_positions(item, before)

    def process(self, item: Opening | Request) -> Iterator[object]:
        if isinstance(item, Request):
            yield from self._history.answer(item, text_entries(item))
