"""The settings that a conversation may choose for itself."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from omni_pipeline.errors import OmniError
from omni_pipeline.settings.loading import Choice, flatten, load_settings
from omni_pipeline.settings.schema import Settings

_AT_START = (
    "system_prompt",
    "assistant_prompt",
    "seed",
    "speech",
    "force_listen_count",
    "max_slices",
    "step_size",
    "sampling",
)
# The makers' own for turn-based chat. The settings' defaults are theirs for duplex.
_CHAT_DEFAULTS = {
    "sampling.top_k": 100,
    "sampling.repetition_penalty": 1.02,
    "sampling.repetition_window": 128,
    "sampling.length_penalty": 1.0,
    "max_slices": 9,
}


def changed(settings: Settings, changes: Mapping[str, object], allowed: Collection[str] = _AT_START) -> Settings:
    """A copy of `settings` with checked `changes`. `allowed` holds the names of settings and of whole groups."""
    choices = [Choice(name, value, "the conversation") for name, value in changes.items()]
    load_settings(choices=choices, environ={})  # refuses a bad one by name
    for name in changes:
        if name.partition(".")[0] not in allowed:
            raise OmniError(f"{name} cannot be changed here; these can: {', '.join(allowed)}")
    return settings.changed(dict(changes))


def with_chat_defaults(settings: Settings) -> Settings:
    chosen = dict(flatten(settings.model_dump(exclude_unset=True)))
    return settings.changed({name: value for name, value in _CHAT_DEFAULTS.items() if name not in chosen})
