"""The messages of a chat completion request."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from omni_pipeline import Engine, Frame, Message, OmniError, ToolCall
from omni_pipeline.events import Floats, Picture
from omni_pipeline.server.intake import Intake
from omni_pipeline.server.openai.common import data_url
from omni_pipeline.server.openai.errors import blaming, missing
from omni_pipeline.server.wire import Wire, as_parts, field_at

_FIELDS = {  # where each type of part has its value
    "text": "text",
    "refusal": "refusal",
    "image_url": "image_url.url",
    "input_audio": "input_audio.data",
    "audio_url": "audio_url.url",
    "video_url": "video_url.url",
}
_NEEDS = {"image_url": "pictures", "video_url": "pictures", "input_audio": "sound", "audio_url": "sound"}


class CompletionPart(Wire):
    type: Literal["text", "refusal", "image_url", "input_audio", "audio_url", "video_url"]
    text: str | None = None
    refusal: str | None = None
    image_url: str | None = field_at("image_url.url", "image_url")
    input_audio: str | None = field_at("input_audio.data")
    audio_url: str | None = field_at("audio_url.url", "audio_url")
    video_url: str | None = field_at("video_url.url", "video_url")

    def weigh(self, where: str, engine: Engine, intake: Intake) -> None:
        what, value = self._value(where)
        with blaming(f"{where}.type", "unsupported_value"):
            if self.type in _NEEDS and _NEEDS[self.type] not in engine.abilities:
                raise OmniError(f"{where}: this engine cannot take {_NEEDS[self.type]}")
        with blaming(what):
            if self.type.endswith("_url"):
                data_url(value, what)
            if self.type == "image_url":
                intake.expect(pictures=1)
            elif self.type in _NEEDS:
                intake.expect_file(value, what, with_pictures=self.type == "video_url")

    def read(self, where: str, intake: Intake) -> Sequence[str | Floats | Picture | Frame]:
        what, value = self._value(where)
        with blaming(what, "invalid_image_format" if self.type == "image_url" else "invalid_value"):
            if self.type == "image_url":
                return [intake.picture(value, what)]
            if self.type == "video_url":
                return intake.video(value, what, with_pictures=True)
            if self.type in _NEEDS:
                return [intake.sound(value, what)]
        return [value]

    def _value(self, where: str) -> tuple[str, str]:
        """Its value's path, and that value."""
        what = f"{where}.{_FIELDS[self.type]}"
        value = getattr(self, self.type)
        if value is None:
            raise missing(what)
        return what, value


class EarlierCall(Wire):
    id: str = ""
    name: str = field_at("function.name", default=...)
    arguments: str | None = field_at("function.arguments")


class CompletionMessage(Wire):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[list[CompletionPart], BeforeValidator(as_parts)] = Field(default_factory=list, max_length=256)
    transcript: str | None = field_at("audio.transcript")
    tool_calls: list[EarlierCall] = Field(default_factory=list, max_length=256)
    tool_call_id: str = ""

    def read(self, where: str, intake: Intake) -> Message:
        if "content" not in self.model_fields_set and not self.tool_calls and self.transcript is None:
            raise missing(f"{where}.content")
        with blaming(f"{where}.tool_calls"):
            if self.tool_calls and self.role != "assistant":
                raise OmniError(f"{where}: only the assistant's messages have tool_calls")
        parts = [each for at, part in enumerate(self.content) for each in part.read(f"{where}.content.{at}", intake)]
        calls = [ToolCall(name=call.name, arguments=call.arguments or "{}") for call in self.tool_calls]
        return Message("system" if self.role == "developer" else self.role, parts or self.transcript or "", calls)


def read_messages(sent: Sequence[CompletionMessage], engine: Engine, intake: Intake) -> list[Message]:
    order = _results_in_order(sent)
    for number, message in enumerate(sent):
        for index, part in enumerate(message.content):
            part.weigh(f"messages.{number}.content.{index}", engine, intake)
    return [sent[number].read(f"messages.{number}", intake) for number in order]


def _results_in_order(sent: Sequence[CompletionMessage]) -> list[int]:
    """The messages' numbers, with each run of results in the order of its calls: a prompt has no ids to pair them."""
    places = []
    caller = 0
    for number, message in enumerate(sent):
        if message.role != "tool":
            caller = number
            places.append((number, -1))
            continue
        calls = [call.id for call in sent[caller].tool_calls]
        with blaming(f"messages.{number}.{'tool_call_id' if calls else 'role'}"):
            if not calls:
                raise OmniError(f"messages.{number}.role: a message of a tool should follow one with tool_calls")
            if message.tool_call_id not in calls:
                raise OmniError(f"messages.{number}.tool_call_id should be one of {', '.join(calls)}")
        places.append((caller, calls.index(message.tool_call_id)))
    return sorted(range(len(sent)), key=places.__getitem__)
