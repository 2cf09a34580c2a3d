"""What may differ from one conversation to the next on the same engine."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from omni_pipeline.config import Choice, flatten, load_settings
from omni_pipeline.errors import OmniError
from omni_pipeline.events import INPUT_RATE, Floats
from omni_pipeline.framing import check_sound
from omni_pipeline.media.recording import LONGEST_VOICE_S
from omni_pipeline.settings import Settings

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


@dataclass(frozen=True, kw_only=True)
class Options:
    """docs/api.md describes each one. What is left out follows the engine's settings."""

    settings: Mapping[str, object] = field(default_factory=dict)  # by dotted name
    raw_prompt: tuple[str, str] | None = None  # before and after the reference, special tokens included
    reference: Floats | None = None  # the voice in the LLM's prompt: mono, 16 kHz
    voice: Floats | Path | None = None  # the voice that is heard: such a clip, or a prompt cache

    def __post_init__(self) -> None:
        raw = self.raw_prompt
        if raw is not None and not (isinstance(raw, tuple | list) and [type(part) for part in raw] == [str, str]):
            raise OmniError("raw_prompt must be two strings: the text before the reference voice, and the text after")
        for name, clip in (("the reference voice", self.reference), ("the voice", self.voice)):
            if clip is None or (isinstance(clip, Path) and clip is self.voice):
                continue
            if not 0.1 <= (seconds := len(check_sound(clip, name)) / INPUT_RATE) <= LONGEST_VOICE_S:
                raise OmniError(f"{name} lasts {seconds:.2f} s; it should last 0.1 to {LONGEST_VOICE_S} s")


def changed(settings: Settings, changes: Mapping[str, object], allowed: Collection[str] = _AT_START) -> Settings:
    """`allowed` holds the names of settings and of whole groups."""
    load_settings(None, [Choice(name, value, "the conversation") for name, value in changes.items()], {})
    for name in changes:
        if name.partition(".")[0] not in allowed:
            raise OmniError(f"{name} cannot be changed here; these can: {', '.join(allowed)}")
    return settings.changed(dict(changes))


def with_chat_defaults(settings: Settings) -> Settings:
    chosen = dict(flatten(settings.model_dump(exclude_unset=True)))
    return settings.changed({name: value for name, value in _CHAT_DEFAULTS.items() if name not in chosen})
