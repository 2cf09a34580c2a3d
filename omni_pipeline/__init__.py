"""Run MiniCPM-o 4.5 in full duplex. The names below are the public interface; the rest may change."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

from omni_pipeline.runtime import openmp as _openmp

if TYPE_CHECKING:
    from omni_pipeline.engine.chat import Chat
    from omni_pipeline.engine.conversation import Conversation
    from omni_pipeline.engine.engine import Engine, open_engine
    from omni_pipeline.engine.options import Options
    from omni_pipeline.errors import BusyError, ContextError, OmniError
    from omni_pipeline.events import Decision, Dropped, Finished, Frame, Heard, Message, Speech, Text, Tool, ToolCall
    from omni_pipeline.media.recording import Recording
    from omni_pipeline.runtime.stage import Event, Interrupted
    from omni_pipeline.settings import Settings
    from omni_pipeline.settings.loading import load_settings

_openmp.spin_at_barriers()

__version__ = "0.1.0"
__all__ = [
    "BusyError",
    "Chat",
    "ContextError",
    "Conversation",
    "Decision",
    "Dropped",
    "Engine",
    "Event",
    "Finished",
    "Frame",
    "Heard",
    "Interrupted",
    "Message",
    "OmniError",
    "Options",
    "Recording",
    "Settings",
    "Speech",
    "Text",
    "Tool",
    "ToolCall",
    "load_settings",
    "open_engine",
]

# Imported on first use, so that the report tools run on the standard library alone.
_HOMES = {
    "engine.chat": ("Chat",),
    "settings.loading": ("load_settings",),
    "engine.conversation": ("Conversation",),
    "engine.engine": ("Engine", "open_engine"),
    "errors": ("BusyError", "ContextError", "OmniError"),
    "events": ("Decision", "Dropped", "Finished", "Frame", "Heard", "Message", "Speech", "Text", "Tool", "ToolCall"),
    "media.recording": ("Recording",),
    "engine.options": ("Options",),
    "runtime.stage": ("Event", "Interrupted"),
    "settings": ("Settings",),
}


def __getattr__(name: str) -> object:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
