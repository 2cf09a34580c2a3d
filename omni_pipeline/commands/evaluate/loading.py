"""The models that an evaluation needs: the engine under test, and the recogniser that listens to it."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

from omni_pipeline import Engine, Settings, open_engine
from omni_pipeline.backends.placing import place
from omni_pipeline.commands.view import progress
from omni_pipeline.events import INPUT_RATE, Floats
from omni_pipeline.minicpm.bundle import WEIGHTS_KEY
from omni_pipeline.recipes import find_model
from omni_pipeline.recipes.minicpm import Minicpm
from omni_pipeline.recipes.model import Model
from omni_pipeline.settings.loading import flatten
from omni_pipeline.voices.making import make_blank_voice

WHISPER = "whisper-base"
_WHISPER_SAMPLES = 29 * INPUT_RATE  # it hears 30 s, the silence after the speech included
_OFFICIAL_LLM = 36, 4096  # layers, and their width


def with_defaults(settings: Settings, defaults: Mapping[str, object]) -> Settings:
    chosen = dict(flatten(settings.model_dump(exclude_unset=True)))
    return settings.changed({name: value for name, value in defaults.items() if name not in chosen})


def open_for_questions(settings: Settings) -> Engine:
    """The harness's prompt has no reference voice, so the bundle's own is left out. `ref_audio` still gives one."""
    model = find_model(settings)
    if isinstance(model, Minicpm):
        model.reference_voice = settings.ref_audio
    return Engine(model.recipe(), model.settings, progress)


def open_for_cloning(settings: Settings) -> Engine:
    """An engine whose every chat will bring a voice, so that `ode_steps` need not be those of the bundle's own."""
    model = find_model(settings)
    if not isinstance(model, Minicpm) or settings.ode_steps in (None, model.bundle.ode_steps):
        return open_engine(settings, progress)
    model.bundle.check_flow()
    with tempfile.TemporaryDirectory() as folder:  # an engine keeps its files open
        blank = Path(folder, "blank.voice.gguf")
        make_blank_voice(blank, model.bundle, settings.ode_steps, model.placements["flow"].threads)
        return open_engine(settings.changed({"voice": blank}), progress)


def weights_caveat(model: Model) -> str | None:
    """Why these cannot be the weights that the gates were set for."""
    if not isinstance(model, Minicpm):
        return f"the engine is {model.name}, not MiniCPM-o 4.5"
    llm = model.bundle.llm
    if WEIGHTS_KEY in llm.meta:
        return f"the weights are {llm.meta[WEIGHTS_KEY]}"
    if (llm.count("blk."), llm.shape("token_embd.weight")[-1]) != _OFFICIAL_LLM:
        return "the LLM does not have the official dimensions"
    return None


def load_whisper(settings: Settings) -> Callable[[Floats], str]:
    """On the CPU, so that a score does not depend on the device under test."""
    from omni_pipeline.backends.builtin.layers import bind
    from omni_pipeline.lite.models import find_whisper
    from omni_pipeline.lite.whisper import Transcriber

    placement = place(Settings(device="cpu", threads=settings.threads), ["apm"])["apm"]
    transcribe = Transcriber(find_whisper(), bind(placement))

    def transcribe_all(sound: Floats) -> str:
        starts = range(0, len(sound), _WHISPER_SAMPLES)
        return " ".join(transcribe(sound[start : start + _WHISPER_SAMPLES]) for start in starts)

    return transcribe_all
