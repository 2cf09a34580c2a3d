"""What a client may choose for its session, or for one response."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Annotated, Literal

from pydantic import Field

from omni_pipeline import Engine, OmniError
from omni_pipeline.server.openai.common import model_name
from omni_pipeline.server.openai.realtime.listener import RULES
from omni_pipeline.server.wire import Json, Wire, field_at


class Format(Wire):
    type: Literal["audio/pcm"] = "audio/pcm"
    rate: Literal[24000] = 24000


class Detection(Wire):
    type: Literal["server_vad", "semantic_vad"] = "server_vad"
    create_response: bool = True
    interrupt_response: bool = True


class Wishes(Wire):
    """The `session` of session.update, or the `response` of response.create."""

    type: Literal["realtime"] = "realtime"
    instructions: str | None = None
    output_modalities: Annotated[list[Literal["text", "audio"]], Field(min_length=1)] | None = None
    max_output_tokens: Annotated[int, Field(ge=1)] | Literal["inf"] | None = None
    detection: Detection | None = field_at("audio.input.turn_detection")
    transcription: Json | None = field_at("audio.input.transcription")
    input_format: Format | None = field_at("audio.input.format")
    output_format: Format | None = field_at("audio.output.format")
    metadata: dict[str, str] | None = None
    conversation: Literal["auto"] = "auto"
    input: object = None
    tools: object = None
    prompt: object = None


@dataclass(frozen=True)
class RealtimeConfig:
    spoken: bool
    detection: Detection | None
    instructions: str | None = None
    max_output_tokens: int | Literal["inf"] = "inf"
    transcription: Json | None = None

    @property
    def modalities(self) -> list[str]:
        return ["audio" if self.spoken else "text"]

    def changed(self, wishes: Wishes, engine: Engine) -> RealtimeConfig:
        """This with the wishes applied. What is left out stays, and null switches off."""
        if wishes.tools or wishes.prompt or wishes.input is not None:
            raise OmniError("tools, prompt and input are not supported; leave them out")
        given = wishes.model_fields_set & {"instructions", "detection", "transcription"}
        config = replace(
            self,
            **{name: getattr(wishes, name) for name in given},
            max_output_tokens=wishes.max_output_tokens or self.max_output_tokens,
            spoken="audio" in (wishes.output_modalities or self.modalities),
        )
        if config.spoken and "speech" not in engine.abilities:
            raise OmniError('this engine has no speech; output_modalities should be ["text"]')
        return config

    def describe(self, session_id: str, engine: Engine) -> Json:
        """What is in effect, which for the voice and the detector's rules may not be what was asked for."""
        pcm = Format().model_dump()
        detection = self.detection.model_dump() | RULES if self.detection else None
        return {
            "type": "realtime",
            "object": "realtime.session",
            "id": session_id,
            "model": model_name(engine),
            "instructions": self.instructions,
            "output_modalities": self.modalities,
            "max_output_tokens": self.max_output_tokens,
            "tools": [],
            "audio": {
                "input": {"format": pcm, "turn_detection": detection, "transcription": self.transcription},
                "output": {"format": pcm, "voice": "default", "speed": 1.0},
            },
        }
