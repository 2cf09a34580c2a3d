"""What OpenAI's routes share: the names of models and voices, and media that come as URLs."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from pydantic import BeforeValidator, Field

from omni_pipeline import Engine, OmniError
from omni_pipeline.server.openai.errors import ApiError

DUPLEX = "-duplex"  # ends the name under which the model itself decides when to speak
_VOICE_FILE = ".voice.gguf"
_CANNOT = {
    "pictures": "take pictures",
    "sound": "take sound",
    "speech": "speak: it has no speech",
    "thinking": "think: it has no thinking",
    "duplex": "hold a duplex conversation",
}


def _voice_name(voice: object) -> object:
    return voice.get("id") if isinstance(voice, dict) else voice


Voice = Annotated[str, BeforeValidator(_voice_name), Field(max_length=256)]


def model_name(engine: Engine) -> str:
    return engine.settings.model.name.removesuffix(".gguf") if engine.settings.model else "lite"


def find_voice(engine: Engine, name: str | None) -> Path | None:
    """The file of that name in `voices/` beside the model. None stands for the engine's own voice."""
    model = engine.settings.model
    if model is None or name is None:
        return None
    folder = (model if model.is_dir() else model.parent) / "voices"
    return next((path for path in folder.glob(f"*{_VOICE_FILE}") if path.name == name + _VOICE_FILE), None)


def require(engine: Engine, ability: str, param: str) -> None:
    if ability not in engine.abilities:
        raise ApiError(f"{param}: this engine cannot {_CANNOT[ability]}", "unsupported_value", param)


def data_url(url: str, what: str) -> str:
    if not url.startswith("data:"):
        raise OmniError(f"{what} should be a data: URL; this server fetches nothing and opens no path")
    return url
