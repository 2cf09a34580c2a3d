"""What may differ from one conversation to the next on the same engine."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from omni_pipeline.errors import OmniError
from omni_pipeline.events import INPUT_RATE, Floats
from omni_pipeline.media.framing import check_sound
from omni_pipeline.media.recording import LONGEST_VOICE_S
from omni_pipeline.weights.gguf_file import GgufFile


@dataclass(frozen=True, kw_only=True)
class Options:
    """docs/api.md describes each one. What is left out follows the engine's settings."""

    settings: Mapping[str, object] = field(default_factory=dict)  # by dotted name
    raw_prompt: tuple[str, str] | None = None  # before and after the reference, special tokens included
    reference: Floats | None = None  # the voice in the LLM's prompt: mono, 16 kHz
    voice: Floats | Path | GgufFile | None = None  # the voice that is heard: such a clip, or a prompt cache

    def __post_init__(self) -> None:
        raw = self.raw_prompt
        if raw is not None and not (isinstance(raw, tuple | list) and [type(part) for part in raw] == [str, str]):
            raise OmniError("raw_prompt must be two strings: the text before the reference voice, and the text after")
        for name, clip in (("the reference voice", self.reference), ("the voice", self.voice)):
            if clip is None or (isinstance(clip, Path | GgufFile) and clip is self.voice):
                continue
            if not 0.1 <= (seconds := len(check_sound(clip, name)) / INPUT_RATE) <= LONGEST_VOICE_S:
                raise OmniError(f"{name} lasts {seconds:.2f} s; it should last 0.1 to {LONGEST_VOICE_S} s")
