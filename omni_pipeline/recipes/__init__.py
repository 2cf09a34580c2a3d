"""The models as pipelines. This is the only place where a model, a backend and a placement meet."""

from __future__ import annotations

from omni_pipeline.errors import OmniError
from omni_pipeline.minicpm.bundle import Bundle
from omni_pipeline.recipes.lite import Lite
from omni_pipeline.recipes.minicpm import Minicpm
from omni_pipeline.recipes.model import Model
from omni_pipeline.recipes.text import TextModel
from omni_pipeline.settings import Settings
from omni_pipeline.weights.hf_folder import HfFolder, find_hf_folder


def find_model(settings: Settings) -> Model:
    """The model that these settings run. Only the header of the LLM's file is read."""
    if settings.model is None:
        return Lite(settings)
    if folder := find_hf_folder(settings.model):
        return TextModel(settings, HfFolder(folder))
    bundle = Bundle(settings.model, settings.voice)
    return TextModel(settings, bundle.llm) if bundle.text_only else Minicpm(settings, bundle)


def require_minicpm(settings: Settings, purpose: str) -> Minicpm:
    """For what only MiniCPM-o can do."""
    model = find_model(settings)
    if isinstance(model, Minicpm):
        return model
    if isinstance(model, TextModel):
        raise model.not_minicpm()
    raise OmniError(f"{purpose} needs MiniCPM-o: pass -m")
