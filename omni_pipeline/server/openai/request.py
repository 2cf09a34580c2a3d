"""The body of a chat completion request."""

from __future__ import annotations

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from omni_pipeline import Message, OmniError, Options
from omni_pipeline.events import Floats, Picture
from omni_pipeline.server.intake import Intake
from omni_pipeline.server.openai.common import read_image
from omni_pipeline.server.wire import Knobs, Wire, as_parts, field_at

_BUDGETS = {"minimal": 64, "low": 256, "medium": 1024}  # tokens of thought; greater efforts have no bound
# Ignoring these would give an answer to another question. Each may have the value that asks for nothing.
_UNSUPPORTED: dict[str, object] = {
    "n": 1,
    "tools": [],
    "functions": [],
    "logprobs": False,
    "logit_bias": {},
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "response_format": {"type": "text"},
}

Stop = Annotated[str, Field(min_length=1, max_length=256)]


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


class CompletionPart(Wire):
    type: Literal["text", "image_url", "input_audio"]
    text: str | None = None
    url: str | None = field_at("image_url.url")
    sound: str | None = field_at("input_audio.data")

    def weigh(self, where: str, intake: Intake) -> None:
        if self.type == "image_url":
            intake.expect(pictures=1)
        elif self.type == "input_audio" and self.sound:
            intake.expect_file(self.sound, f"{where}.input_audio.data")

    def read(self, where: str, intake: Intake) -> str | Floats | Picture:
        if self.type == "text" and self.text is not None:
            return self.text
        if self.type == "image_url" and self.url:
            return read_image(self.url, f"{where}.image_url.url", intake)
        if self.type == "input_audio" and self.sound:
            return intake.sound(self.sound, f"{where}.input_audio.data")
        field = {"text": "text", "image_url": "image_url.url", "input_audio": "input_audio.data"}[self.type]
        raise OmniError(f"{where}.{field} is required")


class CompletionMessage(Wire):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[list[CompletionPart], BeforeValidator(as_parts), Field(max_length=256)]


class Audio(Wire):
    format: Literal["wav", "pcm16", "flac", "mp3", "opus", "aac"]


class Completion(Knobs):
    messages: list[CompletionMessage] = Field(min_length=1, max_length=1024)
    modalities: list[Literal["text", "audio"]] | None = None
    audio: Audio | None = None
    stream: bool | None = None
    include_usage: bool | None = field_at("stream_options.include_usage")
    max_tokens: int | None = Field(default=None, ge=1)
    max_completion_tokens: int | None = Field(default=None, ge=1)
    stop: Annotated[list[Stop], BeforeValidator(_as_list)] = Field(default_factory=list, max_length=16)
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh"] | None = None
    thinking: bool | None = field_at("chat_template_kwargs.enable_thinking")
    thinking_budget: int | None = Field(default=None, ge=0)

    @model_validator(mode="before")
    @classmethod
    def _supported(cls, body: object) -> object:
        for name, plain in _UNSUPPORTED.items():
            if isinstance(body, dict) and body.get(name) not in (None, plain):
                raise ValueError(f"{name} is not supported; leave it out")
        return body

    @model_validator(mode="after")
    def _speakable(self) -> Self:
        if self.spoken and self.stream and self.sound_format != "pcm16":
            raise ValueError("audio.format should be pcm16 in a stream")
        if self.spoken and self.stop:
            raise ValueError("stop cannot be used with audio output")
        return self

    @property
    def spoken(self) -> bool:
        return "audio" in (self.modalities or ())

    @property
    def sound_format(self) -> str:
        if self.audio:
            return self.audio.format
        return "pcm16" if self.stream else "wav"

    def options(self) -> Options:
        return Options(settings=self.settings() | {"speech": self.spoken})

    def limits(self) -> dict[str, Any]:
        """The keyword arguments of `Chat.ask`."""
        effort = self.reasoning_effort
        budget = self.thinking_budget
        implied = effort != "none" if effort else budget is not None
        return {
            "max_tokens": self.max_completion_tokens or self.max_tokens,
            "thinking": implied if self.thinking is None else self.thinking,
            "thinking_budget": _BUDGETS.get(effort or "") if budget is None else budget,
        }

    def read(self, intake: Intake) -> list[Message]:
        for number, turn in enumerate(self.messages):
            for index, part in enumerate(turn.content):
                part.weigh(f"messages.{number}.content.{index}", intake)
        messages = []
        for number, turn in enumerate(self.messages):
            parts = [part.read(f"messages.{number}.content.{index}", intake) for index, part in enumerate(turn.content)]
            messages.append(Message("system" if turn.role == "developer" else turn.role, parts))
        return messages
