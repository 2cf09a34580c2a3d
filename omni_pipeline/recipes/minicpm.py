"""MiniCPM-o 4.5 as a pipeline."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import ClassVar

from omni_pipeline.backends import backend_of, open_backend
from omni_pipeline.events import INPUT_RATE
from omni_pipeline.inputs import Opening
from omni_pipeline.llm.embedding_cache import EmbeddingCache
from omni_pipeline.media.recording import read_voice
from omni_pipeline.minicpm.bundle import REFERENCE_VOICE, TOKENIZER_CONFIG, WEIGHTS_KEY, Bundle
from omni_pipeline.minicpm.input_stages import ApmModule, VpmModule
from omni_pipeline.minicpm.interfaces import Backend
from omni_pipeline.minicpm.llm_stages import LlmModule
from omni_pipeline.minicpm.speech_stages import FlowModule, TtsModule, VocoderModule
from omni_pipeline.minicpm.token2wav import OUTPUT_RATE
from omni_pipeline.recipes.model import SPEECH_STAGES, Model
from omni_pipeline.recipes.recipe import Recipe, describe_size, llm_to_load
from omni_pipeline.runtime.placement import Placement
from omni_pipeline.runtime.stage import Module
from omni_pipeline.settings import Settings
from omni_pipeline.voices.store import VoiceStore

_ENCODERS: dict[str, type[VpmModule | ApmModule]] = {"vpm": VpmModule, "apm": ApmModule}
_MODULES: dict[str, Callable[[Backend, Bundle, Placement], Module]] = {
    "llm": LlmModule,
    "tts": TtsModule,
    "flow": FlowModule,
    "vocoder": VocoderModule,
}


class Minicpm(Model):
    name = "minicpm-o-4.5"
    sources: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "vpm": (),
        "apm": (),
        "llm": ("apm", "vpm"),
        "tts": ("llm",),
        "flow": ("tts",),
        "vocoder": ("flow",),
    }

    def __init__(self, settings: Settings, bundle: Bundle) -> None:
        super().__init__(settings)
        self.bundle = bundle

    @cached_property
    def reference_voice(self) -> Path | None:
        """The voice in the prompt of a conversation that brings none."""
        if self.settings.ref_audio:
            return self.settings.ref_audio
        default = self.bundle.folder / REFERENCE_VOICE
        return default if default.exists() else None

    def check(self) -> None:
        speech = any(stage in SPEECH_STAGES for stage in self.stages)
        self.bundle.check(vision="vpm" in self.stages, speech=speech, ode_steps=self.settings.ode_steps)

    def loader(self, stage: str) -> Callable[[Placement], Module]:
        """What loads one stage's module, on the calling thread."""
        if stage == "llm":
            self.bundle.llm = llm_to_load(self.bundle.llm, self.settings, self.placements["llm"])
        if stage in _ENCODERS:
            return partial(_ENCODERS[stage], self._backend, self.bundle, cache=self._embeddings)
        return partial(_MODULES[stage], self._backend, self.bundle)

    @cached_property
    def _embeddings(self) -> EmbeddingCache:
        return EmbeddingCache(self.settings.media_cache_mb * 10**6)

    @cached_property
    def _backend(self) -> Backend:
        return open_backend(self.settings, self.stages)

    def recipe(self) -> Recipe:
        settings = self.settings
        self.check()
        reference = read_voice(self.reference_voice) if self.reference_voice else None
        voices = VoiceStore(self.bundle, settings)
        nodes = self._wire({stage: self.loader(stage) for stage in self.stages})

        def prepare(opening: Opening) -> Opening:
            return voices.resolve(replace(opening, reference=reference) if opening.reference is None else opening)

        abilities = {"duplex", "sound", "typing", "thinking", "chinese"}
        if settings.vision:
            abilities.add("pictures")
        if settings.speech:
            abilities.add("speech")
        return Recipe(
            name=self.name,
            nodes=nodes,
            frame_samples=INPUT_RATE,
            output_rate=OUTPUT_RATE,
            decider="llm",
            abilities=frozenset(abilities),
            prepare=prepare,
            facts=self._facts(),
            make_voice=voices.make if settings.speech else None,
        )

    def _facts(self) -> dict[str, str]:
        settings, bundle = self.settings, self.bundle
        backend: str = settings.backend
        if others := [name for name in self.stages if settings.stage(name).backend not in (None, backend)]:
            groups = itertools.groupby(others, partial(backend_of, settings))
            listing = "; ".join(f"{', '.join(names)}: {other}" for other, names in groups)
            backend += f" ({listing})"
        facts = {
            "backend": backend,
            "model": str(bundle.llm_path),
            "llm size": describe_size(bundle.llm, settings),
            "weights": str(bundle.llm.meta.get(WEIGHTS_KEY, "as given")),
            "reference voice": str(self.reference_voice or "none"),
        }
        if settings.voice:
            facts["voice"] = str(settings.voice)
        facts["forbidden tokens"] = TOKENIZER_CONFIG if (bundle.folder / TOKENIZER_CONFIG).exists() else "by rule"
        return facts
