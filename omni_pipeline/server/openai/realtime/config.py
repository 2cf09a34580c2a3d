"""What a client may choose for its session, or for one response."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from omni_pipeline import Engine, OmniError, Options, Tool
from omni_pipeline.server.openai.common import DUPLEX, Voice, find_voice, model_name, require
from omni_pipeline.server.openai.errors import ApiError
from omni_pipeline.server.openai.realtime.beta import FORMATS
from omni_pipeline.server.openai.sound import PCM_RATE, Bare
from omni_pipeline.server.openai.tools import MOST_TOOLS, Function, ToolChoice
from omni_pipeline.server.wire import Json, Wire, parse

_SILENCE_MS = {"low": 1600, "medium": 640, "auto": 640, "high": 320}  # by eagerness
# Where each wish is found: in today's protocol, and then in the beta.
_PATHS = {
    "type": ("type",),
    "model": ("model",),
    "instructions": ("instructions",),
    "modalities": ("output_modalities", "modalities"),
    "max_output_tokens": ("max_output_tokens", "max_response_output_tokens"),
    "temperature": ("temperature",),
    "detection": ("audio.input.turn_detection", "turn_detection"),
    "transcription": ("audio.input.transcription", "input_audio_transcription"),
    "input_format": ("audio.input.format", "input_audio_format"),
    "output_format": ("audio.output.format", "output_audio_format"),
    "voice": ("audio.output.voice", "voice"),
    "speed": ("audio.output.speed", "speed"),
    "tools": ("tools",),
    "tool_choice": ("tool_choice",),
    "parallel_tool_calls": ("parallel_tool_calls",),
    "prompt": ("prompt",),
}
_ALL_PATHS = [path for paths in _PATHS.values() for path in paths]
_LIKENESS = 0.85  # of a misspelt name to the right one. No field that OpenAI has and we ignore comes so near
_SWITCHED_OFF_BY_NULL = ("instructions", "detection", "transcription")
_ABSENT = object()


class Format(Wire):
    type: Literal["audio/pcm", "audio/pcmu", "audio/pcma"] = "audio/pcm"
    rate: int | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, name: object) -> object:
        if isinstance(name, str) and name not in FORMATS:
            raise ValueError(f"should be {', '.join(FORMATS)}")
        return {"type": FORMATS[name]} if isinstance(name, str) else name

    @model_validator(mode="after")
    def _one_rate(self) -> Format:
        if self.type == "audio/pcm" and self.rate not in (None, PCM_RATE):
            raise ValueError(f"the rate of audio/pcm should be {PCM_RATE}")
        return self

    @property
    def kind(self) -> Bare:
        kinds: dict[str, Bare] = {"audio/pcm": "pcm", "audio/pcmu": "pcmu", "audio/pcma": "pcma"}
        return kinds[self.type]

    def describe(self) -> Json:
        return {"type": self.type, "rate": PCM_RATE} if self.kind == "pcm" else {"type": self.type}


class Detection(Wire):
    type: Literal["server_vad", "semantic_vad"] = "server_vad"
    create_response: bool = True
    interrupt_response: bool = True
    threshold: float = Field(default=0.5, ge=0.0, le=1.0)
    prefix_padding_ms: int = Field(default=320, ge=0, le=10_000)
    silence_duration_ms: int | None = Field(default=None, ge=0, le=60_000)
    eagerness: Literal["low", "medium", "high", "auto"] = "auto"
    idle_timeout_ms: int | None = Field(default=None, ge=1)

    @property
    def silence_ms(self) -> int:
        return _SILENCE_MS[self.eagerness] if self.silence_duration_ms is None else self.silence_duration_ms

    def describe(self) -> Json:
        return self.model_dump(exclude={"eagerness"}) | {"type": "server_vad", "silence_duration_ms": self.silence_ms}


class Transcription(Wire):
    language: str | None = Field(default=None, max_length=32)


class Wish(Wire):
    """One field of a session or a response. Each is read alone, so that a bad one costs no other."""

    type: Literal["realtime"] | None = None
    model: str | None = None
    instructions: str | None = None
    modalities: Annotated[list[Literal["text", "audio"]], Field(min_length=1)] | None = None
    max_output_tokens: Annotated[
        Annotated[int, Field(ge=1)] | None, BeforeValidator(lambda limit: None if limit == "inf" else limit)
    ] = None
    temperature: float | None = Field(default=None, ge=0.0, le=2.0)
    detection: Detection | None = None
    transcription: Transcription | None = None
    input_format: Format | None = None
    output_format: Format | None = None
    voice: Voice | None = None
    speed: float | None = Field(default=None, ge=0.25, le=4.0)
    tools: list[object] = Field(default_factory=list, max_length=MOST_TOOLS)
    tool_choice: ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    prompt: object = None


@dataclass(frozen=True)
class RealtimeConfig:
    spoken: bool
    detection: Detection | None
    duplex: bool = False
    instructions: str | None = None
    max_output_tokens: int | None = None  # None: the server's bound
    temperature: float | None = None
    transcription: Transcription | None = None
    input_format: Format = Format()  # noqa: RUF009, since it is frozen
    output_format: Format = Format()  # noqa: RUF009
    voice: Path | None = None
    speed: float = 1.0
    tools: tuple[Tool, ...] = ()
    tool_choice: ToolChoice | None = None
    parallel_tool_calls: bool = True

    @property
    def modalities(self) -> list[str]:
        return ["audio" if self.spoken else "text"]

    def options(self, **settings: object) -> Options:
        chosen = {} if self.temperature is None else {"sampling.temperature": self.temperature}
        return Options(settings={"speech": self.spoken, **chosen, **settings}, voice=self.voice)

    def changed(self, wishes: Json, where: str, engine: Engine) -> tuple[RealtimeConfig, list[OmniError]]:
        """This with every wish that can be used, and a refusal for each of the others. What is left out stays."""
        config = self
        refusals: list[OmniError] = list(_misplaced(wishes, where))
        for name, paths in _PATHS.items():
            path = next((path for path in paths if _value_at(wishes, path) is not _ABSENT), None)
            if path is None or (_value_at(wishes, path) is None and name not in _SWITCHED_OFF_BY_NULL):
                continue
            param = f"{where}.{path}"
            try:
                wish = getattr(parse(Wish, {name: _value_at(wishes, path)}, renamed=param), name)
                if name == "tools":
                    wish = _usable_tools(wish, param, refusals)
                config = replace(config, **_granted(name, wish, param, engine))
            except OmniError as refusal:
                refusals.append(refusal)
        return config, refusals

    def describe(self, session_id: str, engine: Engine) -> Json:
        """What is in effect, which may not be what was asked for."""
        transcription = self.transcription and {"model": "whisper-1", "language": self.transcription.language}
        return {
            "type": "realtime",
            "object": "realtime.session",
            "id": session_id,
            "model": model_name(engine) + (DUPLEX if self.duplex else ""),
            "instructions": self.instructions,
            "output_modalities": self.modalities,
            "max_output_tokens": self.max_output_tokens or "inf",
            "tools": [{"type": "function", **vars(tool)} for tool in self.tools],
            "tool_choice": self.tool_choice.describe() if self.tool_choice else "auto",
            "parallel_tool_calls": self.parallel_tool_calls,
            "audio": {
                "input": {
                    "format": self.input_format.describe(),
                    "turn_detection": self.detection and self.detection.describe(),
                    "transcription": transcription,
                    "noise_reduction": None,
                },
                "output": {
                    "format": self.output_format.describe(),
                    "voice": self.voice.name.removesuffix(".voice.gguf") if self.voice else "default",
                    "speed": self.speed,
                },
            },
        }


def _misplaced(wishes: Json, where: str, within: str = "") -> Iterator[ApiError]:
    """Misspelt names, and groups that are no objects.

    Other unknown fields pass: a newer client has some, and pipecat stops reading at an error.
    """
    inner = [path.removeprefix(within) for path in _ALL_PATHS if path.startswith(within)]
    names = {path.partition(".")[0] for path in inner}
    for name, value in wishes.items():
        param = f"{where}.{within}{name}"
        if name not in names:
            for meant in get_close_matches(name, names, 1, _LIKENESS):
                yield ApiError(f"{param} is unknown; did you mean {meant}?", "unknown_parameter", param)
        elif name in inner or value is None:
            continue
        elif isinstance(value, dict):
            yield from _misplaced(value, where, f"{within}{name}.")
        else:
            yield ApiError(f"{param} should be a JSON object", "invalid_type", param)


def _value_at(wishes: Json, path: str) -> object:
    value: object = wishes
    for key in path.split("."):
        value = value.get(key, _ABSENT) if isinstance(value, dict) else _ABSENT
    return value


def _granted(name: str, wish: Any, param: str, engine: Engine) -> dict[str, Any]:
    """The fields of `RealtimeConfig` that one wish changes."""
    if name == "type":
        return {}
    if name == "prompt":
        raise ApiError("there are no stored prompts; send instructions", "unsupported_parameter", param)
    if name == "model":
        if not wish.endswith(DUPLEX):
            return {}  # clients repeat a default name here, whichever their URL has
        require(engine, "duplex", param)
        return {"duplex": True}
    if name == "modalities":
        if "audio" in wish:
            require(engine, "speech", param)
        return {"spoken": "audio" in wish}
    if name == "voice":
        return {"voice": find_voice(engine, wish)}
    return {name: wish}


def _usable_tools(sent: list[object], where: str, refusals: list[OmniError]) -> tuple[Tool, ...]:
    tools: list[Tool] = []
    for number, tool in enumerate(sent):
        try:
            tools.append(parse(Function, tool, within=f"{where}.{number}").read(f"{where}.{number}", tools))
        except OmniError as refusal:
            refusals.append(refusal)
    return tuple(tools)
