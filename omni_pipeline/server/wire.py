"""What the protocols share: checked JSON from a client, JSON over a socket or a stream, and a connection's tasks."""

from __future__ import annotations

import asyncio
import json
import re
import secrets
from collections.abc import Coroutine
from typing import Any, TypeVar

from pydantic import AliasChoices, AliasPath, BaseModel, ConfigDict, Field, ValidationError, model_validator
from starlette.websockets import WebSocket, WebSocketDisconnect

from omni_pipeline.errors import OmniError
from omni_pipeline.server.errors import RequestError
from omni_pipeline.settings.loading import Choice, load_settings

Json = dict[str, Any]
W = TypeVar("W", bound="Wire")

SEND_S = 20  # a client that reads nothing for this long, or is this far behind, is cut off
STALLED = "stalled"  # the key of the ASGI message that says so
IDLE_S = 300  # without input, after which a connected client gives way to another
_SURROGATE = re.compile("[\ud800-\udfff]")


class SlowClientError(Exception):
    """It is no `OmniError`, since a session goes on after some of those."""

    def refusal(self) -> RequestError:
        return RequestError(408, f"the client has not read what it was sent {SEND_S} s ago", reason="slow_client")


class FieldError(OmniError):
    """A refusal by `parse`. `kind` is pydantic's name for the fault, and `limit` the bound that was broken, if any."""

    def __init__(self, message: str, path: list[str], kind: str, limit: object) -> None:
        super().__init__(message)
        self.path = path
        self.kind = kind
        self.limit = limit


class Wire(BaseModel):
    """A JSON object from a client. Types are exact; unknown and null fields are ignored."""

    model_config = ConfigDict(strict=True, extra="ignore", frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _clean(cls, data: object) -> object:
        if not isinstance(data, dict):
            return data
        for key, value in data.items():
            if isinstance(value, str) and not value.isascii() and _SURROGATE.search(value):
                raise ValueError(f"{key} holds half of a surrogate pair, which is not text")
        return {key: value for key, value in data.items() if value is not None}


class Knobs(Wire):
    """The fields that stand for a setting. Where the setting has another name, that is the field's title."""

    seed: int | None = None
    force_listen_count: int | None = None
    temperature: float | None = Field(default=None, title="sampling.temperature")
    top_k: int | None = Field(default=None, title="sampling.top_k")
    top_p: float | None = Field(default=None, title="sampling.top_p")
    length_penalty: float | None = Field(default=None, title="sampling.length_penalty")
    listen_prob_scale: float | None = Field(default=None, title="sampling.listen_prob_scale")
    max_new_speak_tokens_per_chunk: int | None = Field(default=None, title="sampling.max_unit_tokens")
    text_repetition_penalty: float | None = Field(default=None, title="sampling.repetition_penalty")
    text_repetition_window_size: int | None = Field(default=None, title="sampling.repetition_window")
    tts_temperature: float | None = Field(default=None, title="sampling.tts_temperature")

    def settings(self) -> dict[str, object]:
        """The given values by setting. They are checked now, so that a bad one costs the client nothing that it has."""
        fields = Knobs.model_fields
        given = self.model_dump(include=set(fields), exclude_none=True)
        choices = [Choice(fields[name].title or name, value, name) for name, value in given.items()]
        load_settings(choices=choices, environ={})
        return {choice.name: choice.value for choice in choices}


class Reason(Wire):
    reason: str = ""  # why the client stops


def field_at(*paths: str, default: object = None) -> Any:
    """A field that is read from the first of these dotted paths that is there. A default of `...` requires it."""
    return Field(default, validation_alias=AliasChoices(*(AliasPath(*path.split(".")) for path in paths)))


def as_parts(content: object) -> object:
    """A message's content as a list of parts: a bare string stands for one of text."""
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def parse(model: type[W], data: object, *, within: str = "", renamed: str = "") -> W:
    """Check JSON text, or what was read from it. A refusal names the field.

    `within` is the dotted path of `data` in the client's message, and `renamed` that of its only field.
    """
    try:
        return model.model_validate_json(data or b"{}") if isinstance(data, bytes) else model.model_validate(data)
    except ValidationError as error:
        # Of a union's failures, the deepest is the one that the sender meant.
        problem = max(error.errors(), key=lambda each: len(each["loc"]))
    path = [str(part) for part in problem["loc"] if "[" not in str(part)]
    if within or renamed:
        path = [*(within or renamed).split("."), *path[1 if renamed else 0 :]]
    where = ".".join(path) or "the body"
    if problem["type"] == "missing":
        message = f"{where} is required"
    elif problem["type"] == "model_type":
        message = f"{where} should be a JSON object"
    else:
        message = f"{where}: {problem['msg'].removeprefix('Value error, ')}"
    raise FieldError(message, path, problem["type"], next(iter(problem.get("ctx", {}).values()), None))


def new_id(kind: str) -> str:
    return f"{kind}_{secrets.token_hex(12)}"


def server_sent(data: Json | str) -> bytes:
    """One server-sent event. It is ASCII, because clients split on every Unicode line break."""
    return f"data: {data if isinstance(data, str) else json.dumps(data)}\n\n".encode()


async def receive_json(socket: WebSocket, refusal: str) -> tuple[object, int]:
    """The next message and its size. One that is not JSON text is refused in these words."""
    frame = await socket.receive()
    if frame["type"] == "websocket.disconnect":
        raise WebSocketDisconnect
    if frame.get(STALLED):
        raise SlowClientError
    text = frame.get("text") or ""
    try:
        return json.loads(text), len(text)
    except (ValueError, RecursionError):
        raise RequestError(400, refusal, reason="invalid_json") from None


async def send_json(socket: WebSocket, event: Json) -> None:
    try:
        async with asyncio.timeout(SEND_S):
            await socket.send_text(json.dumps(event))
    except TimeoutError:
        raise SlowClientError from None
    except RuntimeError:
        raise WebSocketDisconnect from None


async def until_closed(closed: asyncio.Event, *work: Coroutine[Any, Any, None]) -> None:
    """Run all until one ends or `closed` is set. Raise the first fault, unless it only follows from the closing."""
    tasks = [asyncio.create_task(each) for each in (*work, closed.wait())]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        if not closed.is_set():
            for task in done:
                task.result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
