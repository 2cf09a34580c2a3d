"""The libraries that compute. They know nothing of turns or queues."""

from __future__ import annotations

from omni_pipeline.backends.builtin import BuiltinBackend
from omni_pipeline.minicpm.interfaces import Backend
from omni_pipeline.settings import Settings


def open_backend(settings: Settings) -> Backend:
    return BuiltinBackend(settings)
