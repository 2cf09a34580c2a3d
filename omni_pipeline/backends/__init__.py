"""The libraries that compute. They know nothing of turns or queues."""

from __future__ import annotations

from omni_pipeline.backends.builtin import BuiltinBackend
from omni_pipeline.errors import OmniError
from omni_pipeline.minicpm.interfaces import Backend
from omni_pipeline.settings import BackendName, Settings

_ON_GGML = ("llm", "tts")  # in the builtin backend


class _Mixed:
    """Each module from its own stage's backend."""

    def __init__(self, backends: dict[str, Backend]) -> None:
        self.vision = backends["vpm"].vision
        self.audio = backends["apm"].audio
        self.llm = backends["llm"].llm
        self.tts = backends["tts"].tts
        self.flow = backends["flow"].flow
        self.vocoder = backends["vocoder"].vocoder


def backend_of(settings: Settings, stage: str) -> BackendName:
    return settings.stage(stage).backend or settings.backend


def omni_stages(settings: Settings) -> list[str]:
    return [stage for stage, runs in _stages(settings).items() if runs and backend_of(settings, stage) == "omni"]


def open_backend(settings: Settings) -> Backend:
    builtin, on_omni, stages = BuiltinBackend(settings), omni_stages(settings), _stages(settings)
    if not on_omni:
        return builtin
    if clashes := [stage for stage in _ON_GGML if stages[stage] and stage not in on_omni]:
        raise OmniError(
            f"the {on_omni[0]} stage is on omni and the {clashes[0]} stage on builtin, but their two copies of ggml "
            f"cannot share a process: set stages.{clashes[0]}.backend to omni"
        )
    from omni_pipeline.backends.omni import OmniBackend

    omni = OmniBackend(settings)
    return _Mixed({stage: omni if backend_of(settings, stage) == "omni" else builtin for stage in stages})


def _stages(settings: Settings) -> dict[str, bool]:
    """Each stage, and whether it runs."""
    return {"vpm": settings.vision, "apm": True, "llm": True} | dict.fromkeys(
        ("tts", "flow", "vocoder"), settings.speech
    )
