"""MiniCPM-o 4.5 as a pipeline."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from omni_pipeline.backends.builtin.quantise import quantised
from omni_pipeline.events import INPUT_RATE, Floats
from omni_pipeline.inputs import Opening
from omni_pipeline.minicpm import stages
from omni_pipeline.minicpm.bundle import TOKENIZER_CONFIG, WEIGHTS_KEY, Bundle
from omni_pipeline.minicpm.interfaces import Backend
from omni_pipeline.minicpm.token2wav import OUTPUT_RATE
from omni_pipeline.recipes.recipe import Link, Recipe, describe_size, wire
from omni_pipeline.settings import Settings


def minicpm_recipe(
    bundle: Bundle,
    backend: Backend,
    settings: Settings,
    reference: Floats | None,
    find_voice: Callable[[Opening], Opening],
) -> Recipe:
    """`find_voice` puts a prompt cache in the place of an opening's clip."""
    bundle.check(vision=settings.vision, speech=settings.speech, ode_steps=settings.ode_steps)
    bundle.llm = quantised(bundle.llm, settings)
    parts = backend, bundle, settings
    llm = stages.LlmStage(*parts)
    links = {"vpm": Link(stages.VpmStage(*parts))} if settings.vision else {}
    links["apm"] = Link(stages.ApmStage(*parts))
    links["llm"] = Link(llm, ("apm", "vpm") if settings.vision else ("apm",))
    if settings.speech:
        links["tts"] = Link(stages.TtsStage(*parts), ("llm",), perishable=True)
        links["flow"] = Link(stages.FlowStage(*parts), ("tts",), perishable=True)
        links["vocoder"] = Link(stages.VocoderStage(*parts), ("flow",), perishable=True)

    def prepare(opening: Opening) -> Opening:
        return find_voice(replace(opening, reference=reference) if opening.reference is None else opening)

    others = [name for name in links if settings.stage(name).backend not in (None, settings.backend)]
    exceptions = f" ({', '.join(others)}: {settings.stage(others[0]).backend})" if others else ""
    optional = {"pictures": settings.vision, "speech": settings.speech}
    listed = (bundle.folder / TOKENIZER_CONFIG).exists()
    return Recipe(
        name="minicpm-o-4.5",
        nodes=wire(links, settings),
        frame_samples=INPUT_RATE,
        output_rate=OUTPUT_RATE,
        decider="llm",
        reply_open=llm.reply_open,
        abilities=frozenset({"duplex", "sound", "typing", "thinking", *filter(optional.get, optional)}),
        prepare=prepare,
        facts={
            "backend": settings.backend + exceptions,
            "model": str(bundle.llm_path),
            "llm size": describe_size(bundle.llm, settings),
            "weights": str(bundle.llm.meta.get(WEIGHTS_KEY, "as given")),
            "reference voice": str(settings.ref_audio or "none"),
            **({"voice": str(settings.voice)} if settings.voice else {}),
            "forbidden tokens": TOKENIZER_CONFIG if listed else "by rule",
        },
    )
