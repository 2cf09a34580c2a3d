"""`lite` as a pipeline."""

from __future__ import annotations

from functools import partial

from omni_pipeline.errors import OmniError
from omni_pipeline.events import INPUT_RATE
from omni_pipeline.inputs import Opening
from omni_pipeline.lite import speech_stages, stages
from omni_pipeline.lite.models import DESCRIPTION, find_models
from omni_pipeline.lite.playback import OUTPUT_RATE
from omni_pipeline.recipes.recipe import Link, Recipe, wire
from omni_pipeline.settings import Settings
from omni_pipeline.settings.changes import with_chat_defaults
from omni_pipeline.settings.loading import flatten

_ON_CPU = [f"stages.{name}.device" for name in ("vad", "tts", "flow", "vocoder")]
_DEFAULTS = {
    "vision": False,
    "sampling.temperature": 0.2,  # so small a model gets facts wrong at MiniCPM-o's 0.7
    "sampling.top_p": 0.9,
    "stages.vad.threads": 1,
    "stages.tts.threads": 1,
    "stages.vad.queue": 32,  # its frames are ten times shorter
} | dict.fromkeys(_ON_CPU, "cpu")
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
    *(f"sampling.{name}" for name in ("length_penalty", "listen_prob_scale", "max_unit_tokens")),
    *(f"sampling.{name}" for name in ("tts_temperature", "tts_repetition_penalty")),
}


def ignored_settings(settings: Settings) -> list[str]:
    """Those that were changed, but mean nothing to `lite`."""
    return [name for name, _ in flatten(settings.model_dump(exclude_defaults=True)) if name in _MINICPM_ONLY]


def lite_settings(settings: Settings) -> Settings:
    """Fill in `lite`'s own defaults, and refuse what it cannot do."""
    chosen = dict(flatten(settings.model_dump(exclude_unset=True, exclude_none=True)))
    for name in _ON_CPU:
        if chosen.get(name, "cpu") not in ("cpu", "auto"):
            raise OmniError(f"{name} is {chosen[name]}, but lite runs that stage on the CPU only")
    for name, value in chosen.items():
        if name.endswith("backend") and value != "builtin":
            raise OmniError(f"{name} is {value}, which runs MiniCPM-o only: pass -m")
    fixed = ("vision", *_ON_CPU)
    return settings.changed({name: value for name, value in _DEFAULTS.items() if name in fixed or name not in chosen})


def lite_recipe(settings: Settings) -> Recipe:
    parts = find_models(), settings
    vad = stages.VadStage(*parts)
    links = {
        "vad": Link(vad),
        "apm": Link(stages.WhisperStage(*parts), ("vad",)),
        "llm": Link(stages.ChatStage(*parts), ("apm",)),
    }
    if settings.speech:
        links["tts"] = Link(speech_stages.PhonemeStage(*parts), ("llm",), perishable=True)
        links["flow"] = Link(speech_stages.FlowStage(*parts), ("tts",), perishable=True)
        links["vocoder"] = Link(speech_stages.VocoderStage(*parts), ("flow",), perishable=True)
    return Recipe(
        name="lite",
        nodes=wire(links, settings),
        frame_samples=INPUT_RATE // 10,
        output_rate=OUTPUT_RATE,
        abilities=frozenset({"duplex", "sound", *["speech"] * settings.speech}),
        prepare=partial(_prepare, settings),
        decider="vad",
        reply_open=vad.reply_open,
        input_is_clock=True,
        facts={"model": DESCRIPTION, "limits": "blind, English only"},
    )


def _prepare(settings: Settings, opening: Opening) -> Opening:
    known = ignored_settings(settings if opening.duplex else with_chat_defaults(settings))
    unused = [name for name in ignored_settings(opening.settings) if name not in known]
    return opening.without_voices("the lite engine", unused)
