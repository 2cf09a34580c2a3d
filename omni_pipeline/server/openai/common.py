"""What OpenAI's two protocols share."""

from __future__ import annotations

import secrets

from omni_pipeline import ContextError, Engine
from omni_pipeline.server.demo.link import Json
from omni_pipeline.server.errors import error_body


def model_name(engine: Engine) -> str:
    return engine.settings.model.name.removesuffix(".gguf") if engine.settings.model else "lite"


def new_id(kind: str) -> str:
    return f"{kind}_{secrets.token_hex(12)}"


def error_object(error: Exception) -> Json:
    """Client libraries shorten their history when they see this code."""
    return {**error_body(error), "code": "context_length_exceeded" if isinstance(error, ContextError) else None}
