"""`lite` as a pipeline."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import ClassVar

from omni_pipeline.backends import backend_of, own_backend
from omni_pipeline.errors import OmniError
from omni_pipeline.events import INPUT_RATE
from omni_pipeline.inputs import Opening
from omni_pipeline.lite.input_stages import VadModule, WhisperModule
from omni_pipeline.lite.llm_stages import SmolLmModule
from omni_pipeline.lite.models import DESCRIPTION, VISION_DESCRIPTION, find_models
from omni_pipeline.lite.playback import OUTPUT_RATE
from omni_pipeline.lite.sight import TowerModule
from omni_pipeline.lite.speech_stages import LatentModule, PhonemeModule, WaveModule
from omni_pipeline.llm.embedding_cache import EmbeddingCache
from omni_pipeline.recipes.model import Model
from omni_pipeline.recipes.recipe import Recipe
from omni_pipeline.runtime.placement import SYSFS, Placement, allowed_cpus, cpu_quota
from omni_pipeline.runtime.stage import Module
from omni_pipeline.settings import Settings
from omni_pipeline.settings.changes import with_chat_defaults
from omni_pipeline.settings.loading import flatten

_ON_CPU = [f"stages.{name}.device" for name in ("vad", "tts", "flow", "vocoder")]
_FIXED = dict.fromkeys(_ON_CPU, "cpu")
_DEFAULTS = {
    "sampling.temperature": 0.2,  # so small a model gets facts wrong at MiniCPM-o's 0.7
    "sampling.top_p": 0.9,
    "stages.vad.threads": 1,
    "stages.tts.threads": 1,
    "stages.vad.queue": 32,  # its frames are ten times shorter
}
_MINICPM_ONLY = {
    "ref_audio",
    "voice",
    "voice_models",
    "llm_quant",
    "force_listen_count",
    "max_slices",
    "step_size",
    "ode_steps",
    "tts_gpu_layers",
    *(f"sampling.{name}" for name in ("length_penalty", "listen_prob_scale", "max_unit_tokens", "max_unit_chars")),
    *(f"sampling.{name}" for name in ("tts_temperature", "tts_repetition_penalty")),
}


class Lite(Model):
    name = "lite"
    sources: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "vad": (),
        "vpm": ("vad",),
        "apm": ("vpm",),  # a straight chain: a join would need one item from each side for every frame
        "llm": ("apm",),
        "tts": ("llm",),
        "flow": ("tts",),
        "vocoder": ("flow",),
    }

    def __init__(self, settings: Settings) -> None:
        """Fill in `lite`'s own defaults, and refuse what it cannot do."""
        chosen = dict(flatten(settings.model_dump(exclude_unset=True, exclude_none=True)))
        for name, value in chosen.items():
            if name in _ON_CPU and value not in ("cpu", "auto"):
                raise OmniError(f"{name} is {value}, but lite runs that stage on the CPU only")
            if name.endswith("backend") and value == "omni":
                raise OmniError(f"{name} is {value}, which runs MiniCPM-o only: pass -m")
        defaults = {name: value for name, value in _DEFAULTS.items() if name not in chosen}
        super().__init__(settings.changed(defaults | _FIXED))

    def check(self) -> None:
        """Its files are downloaded, and checked, when it loads."""

    def recipe(self) -> Recipe:
        vision = self.settings.vision
        models = find_models(vision)
        backend = own_backend(self.settings, "llm")
        modules: dict[str, Callable[[Placement], Module]] = {
            "vad": VadModule,
            "vpm": partial(TowerModule, models, EmbeddingCache(self.settings.media_cache_mb * 10**6)),
            "apm": partial(WhisperModule, models),
            "llm": partial(SmolLmModule, backend, models, self.speech_shares_cores()),
            "tts": partial(PhonemeModule, models),
            "flow": partial(LatentModule, models, self.settings.seed),
            "vocoder": partial(WaveModule, models),
        }
        abilities = {"duplex", "sound"}
        if self.settings.speech:
            abilities.add("speech")
        nodes = self._wire(modules)
        description = DESCRIPTION
        if vision:
            abilities.add("pictures")
            description += f" + {VISION_DESCRIPTION}"
        else:
            nodes = [replace(node, sources=("vad",)) if node.name == "apm" else node for node in nodes]
        return Recipe(
            name=self.name,
            nodes=nodes,
            frame_samples=INPUT_RATE // 10,
            output_rate=OUTPUT_RATE,
            abilities=frozenset(abilities),
            prepare=self._prepare,
            decider="vad",
            input_is_clock=True,
            facts={"backend": backend_of(self.settings, "llm"), "model": description, "limits": "English only"},
        )

    def speech_shares_cores(self) -> bool:
        """Whether the LLM would take CPUs from the speech stages, by writing on while they work."""
        llm = self.placements["llm"]
        if not self.settings.speech or llm.device != "cpu":
            return False
        return any(_compete(llm, self.placements[name]) for name in ("flow", "vocoder"))

    def _prepare(self, opening: Opening) -> Opening:
        known = ignored_settings(self.settings if opening.duplex else with_chat_defaults(self.settings))
        unused = [name for name in ignored_settings(opening.settings) if name not in known]
        return opening.noting_unused("the lite engine", unused)


def _compete(one: Placement, other: Placement) -> bool:
    mine, theirs = one.cpus or allowed_cpus(), other.cpus or allowed_cpus()
    threads = one.threads + other.threads
    if threads > (cpu_quota(SYSFS) or threads):
        return True
    return bool(mine & theirs) and threads > len(mine | theirs)


def ignored_settings(settings: Settings) -> list[str]:
    """Those that were changed, but mean nothing to `lite`."""
    ignored = _MINICPM_ONLY - {"llm_quant"} if backend_of(settings, "llm") == "torch" else _MINICPM_ONLY
    return [name for name, _ in flatten(settings.model_dump(exclude_defaults=True)) if name in ignored]
