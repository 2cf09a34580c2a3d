"""The body of a chat completion request."""

from __future__ import annotations

import secrets
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from omni_pipeline import Engine, Options, Tool
from omni_pipeline.llm.grammar import check_schema
from omni_pipeline.server.openai.common import Voice, find_voice, require
from omni_pipeline.server.openai.errors import ApiError, blaming, missing
from omni_pipeline.server.openai.messages import CompletionMessage
from omni_pipeline.server.openai.tools import MOST_TOOLS, Function, ToolChoice, tool_arguments
from omni_pipeline.server.wire import Json, Knobs, Wire, field_at

_BUDGETS = {"minimal": 64, "low": 256, "medium": 1024}  # tokens of thought; greater efforts have no bound
# Ignoring these would give an answer to another question. Each may have the value that asks for nothing.
_UNSUPPORTED: dict[str, object] = {"n": 1, "functions": [], "logprobs": False, "logit_bias": {}}
_ALL = 1_000_000  # more tokens than any vocabulary or context has
_LEAST_TOP_P = 1e-9

Stop = Annotated[str, Field(min_length=1, max_length=256)]
Penalty = Annotated[float, Field(ge=-2.0, le=2.0)]


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _no_limit(count: object) -> object:
    return None if count == -1 else count


def _all_if_none(count: int) -> int:
    return count if count > 0 else _ALL


def _seed(seed: int) -> int:
    """To llama.cpp's users, -1 asks for a new one."""
    return secrets.randbits(63) if seed == -1 else seed % 2**64


TokenLimit = Annotated[Annotated[int, Field(ge=1)] | None, BeforeValidator(_no_limit)]


class Audio(Wire):
    format: Literal["wav", "pcm16", "flac", "mp3", "opus", "aac"]
    voice: Voice | None = None


class ResponseFormat(Wire):
    type: Literal["text", "json_object", "json_schema"]
    wanted: Json | None = field_at("json_schema.schema", "schema")  # the second is llama.cpp's
    strict: bool | None = field_at("json_schema.strict")

    def read(self) -> Json | None:
        if self.type == "text":
            return None
        if self.wanted is None and self.type == "json_schema":
            raise missing("response_format.json_schema.schema")
        schema = {"type": "object"} if self.wanted is None else self.wanted
        with blaming("response_format", "invalid_json_schema"):
            check_schema(schema, "response_format's schema", strict=bool(self.strict))
        return schema


class Completion(Knobs):
    messages: list[CompletionMessage] = Field(min_length=1, max_length=1024)
    modalities: list[Literal["text", "audio"]] | None = None
    audio: Audio | None = None
    stream: bool | None = None
    include_usage: bool | None = field_at("stream_options.include_usage")
    max_tokens: TokenLimit = field_at("max_completion_tokens", "max_tokens", "n_predict")
    stop: Annotated[list[Stop], BeforeValidator(_as_list)] = Field(default_factory=list, max_length=16)
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    thinking: bool | None = field_at("chat_template_kwargs.enable_thinking")
    thinking_budget: int | None = Field(default=None, ge=0)

    tools: list[Function] = Field(default_factory=list, max_length=MOST_TOOLS)
    tool_choice: ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    response_format: ResponseFormat = ResponseFormat(type="text")

    seed: Annotated[int, AfterValidator(_seed)] | None = None
    temperature: Annotated[float, Field(ge=0.0, le=10.0)] | None = None
    top_k: Annotated[int, Field(ge=-1), AfterValidator(_all_if_none)] | None = None
    top_p: Annotated[float, Field(ge=0.0, le=1.0), AfterValidator(lambda p: max(p, _LEAST_TOP_P))] | None = None
    text_repetition_penalty: Annotated[float, Field(gt=0.0, le=10.0)] | None = field_at(
        "text_repetition_penalty", "repetition_penalty", "repeat_penalty"
    )
    text_repetition_window_size: Annotated[int, Field(ge=-1), AfterValidator(lambda n: n % (_ALL + 1))] | None = (
        field_at("text_repetition_window_size", "repeat_last_n")
    )
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None

    n: object = None
    functions: object = None
    logprobs: object = None
    logit_bias: object = None

    @property
    def spoken(self) -> bool:
        return "audio" in (self.modalities or ())

    @property
    def sound_format(self) -> str:
        if self.audio:
            return self.audio.format.removesuffix("16")
        return "pcm" if self.stream else "wav"

    def check(self, engine: Engine) -> None:
        for name, plain in _UNSUPPORTED.items():
            if getattr(self, name) not in (None, plain):
                raise ApiError(f"{name} is not supported; leave it out", "unsupported_parameter", name)
        if not self.spoken:
            return
        require(engine, "speech", "modalities")
        if self.stream and self.sound_format != "pcm":
            raise ApiError("audio.format should be pcm16 in a stream", "unsupported_value", "audio.format")
        for name, given in (("stop", self.stop), ("response_format", self.response_format.type != "text")):
            if given:
                raise ApiError(f"{name} cannot be used with audio output", "unsupported_parameter", name)

    def options(self, engine: Engine) -> Options:
        penalties = self.model_dump(include={"frequency_penalty", "presence_penalty"}, exclude_none=True)
        settings = self.settings() | {f"sampling.{name}": value for name, value in penalties.items()}
        voice = find_voice(engine, self.audio.voice) if self.spoken and self.audio else None
        return Options(settings=settings | {"speech": self.spoken}, voice=voice)

    def arguments(self, engine: Engine) -> dict[str, Any]:
        """The keyword arguments of `Chat.ask`."""
        effort = self.reasoning_effort
        budget = self.thinking_budget
        implied = effort != "none" if effort else budget is not None
        thinking = implied if self.thinking is None else self.thinking
        if thinking:
            require(engine, "thinking", "reasoning_effort")
        tools: list[Tool] = []
        for number, function in enumerate(self.tools):
            tools.append(function.read(f"tools.{number}.function", tools))
        return {
            "max_tokens": self.max_tokens,
            "thinking": thinking,
            "thinking_budget": _BUDGETS.get(effort or "") if budget is None else budget,
            "json_schema": self.response_format.read(),
            **tool_arguments(tools, self.tool_choice, self.parallel_tool_calls),
        }
