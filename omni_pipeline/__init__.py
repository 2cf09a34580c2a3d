"""Run MiniCPM-o 4.5 in full duplex. The names below are the public interface; the rest may change."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from omni_pipeline.config import load_settings
    from omni_pipeline.conversation import Conversation
    from omni_pipeline.engine import Engine, open_engine
    from omni_pipeline.errors import OmniError
    from omni_pipeline.events import Decision, Frame, Heard, Speech
    from omni_pipeline.media.recording import Recording
    from omni_pipeline.runtime.stage import Event, Interrupted
    from omni_pipeline.settings import Settings

__version__ = "0.1.0"
__all__ = [
    "Conversation",
    "Decision",
    "Engine",
    "Event",
    "Frame",
    "Heard",
    "Interrupted",
    "OmniError",
    "Recording",
    "Settings",
    "Speech",
    "load_settings",
    "open_engine",
]

# Imported on first use, so that the report tools run on the standard library alone.
_HOMES = {
    "config": ("load_settings",),
    "conversation": ("Conversation",),
    "engine": ("Engine", "open_engine"),
    "errors": ("OmniError",),
    "events": ("Decision", "Frame", "Heard", "Speech"),
    "media.recording": ("Recording",),
    "runtime.stage": ("Event", "Interrupted"),
    "settings": ("Settings",),
}


def __getattr__(name: str) -> object:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
