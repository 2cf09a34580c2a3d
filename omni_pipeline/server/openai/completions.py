"""One chat completion, whole or as a stream."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from starlette.responses import JSONResponse, Response

from omni_pipeline import ContextError, Finished, Message, Options, Speech, Text, ToolCall
from omni_pipeline.server.errors import RequestError
from omni_pipeline.server.host import Host
from omni_pipeline.server.lease import Lease
from omni_pipeline.server.openai.common import model_name
from omni_pipeline.server.openai.messages import read_messages
from omni_pipeline.server.openai.reply import HttpReply
from omni_pipeline.server.openai.request import Completion
from omni_pipeline.server.openai.sound import as_base64, write_whole
from omni_pipeline.server.wire import Json, new_id, parse, server_sent

Piece = Json | Speech | ToolCall | Finished  # of a reply. Text comes as the fields of a message


class StopFilter:
    """Passes text on up to the first stop string, and holds back what may become one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.stopped = False

    def add(self, text: str, *, final: bool) -> str:
        if self.stopped:
            return ""
        text = self._held + text
        if found := [text.index(stop) for stop in self._stops if stop in text]:
            self.stopped = True
            return text[: min(found)]
        starts = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        free = len(text) if final else next(starts, len(text))
        self._held = text[free:]
        return text[:free]


class Answer(HttpReply):
    _PROMPT = "messages"

    def __init__(self, host: Host, body: bytes) -> None:
        super().__init__(host)
        self._body = body
        self._id = new_id("chatcmpl")
        self._created = int(time.time())
        self._audio = {"id": new_id("audio"), "expires_at": self._created}  # nothing is kept
        self._calls: list[Json] = []

    async def _work(self, lease: Lease) -> Response | bytes:
        engine = lease.engine
        request = await lease.in_thread(partial(parse, Completion, self._body))
        request.check(engine)
        options = request.options(engine)
        arguments = await lease.in_thread(partial(request.arguments, engine))
        await lease.take_seat(queued_bytes=len(self._body))
        intake = lease.intake()
        messages = await lease.in_thread(partial(read_messages, request.messages, engine, intake))
        lease.news(intake.notices)
        stops = StopFilter(request.stop)
        pieces = _within_context(lease, options, messages, arguments, stops)
        if request.stream:
            await self._in_chunks(request, pieces, stops)
            return server_sent("[DONE]")
        return JSONResponse(await self._whole(request, pieces, stops))

    async def _whole(self, request: Completion, pieces: AsyncIterator[Piece], stops: StopFilter) -> Json:
        message: Json = {"role": "assistant", "content": ""}
        sound = [np.empty(0, np.float32)]
        async for piece in pieces:
            if isinstance(piece, Speech):
                sound.append(piece.samples)
            elif isinstance(piece, ToolCall):
                self._note_call(piece)
            elif isinstance(piece, Finished):
                finished = piece
            else:
                message |= {name: message.get(name, "") + text for name, text in piece.items()}
        if self._calls:
            message |= {"content": message["content"].rstrip() or None, "tool_calls": self._calls}
        if request.spoken and message["content"] is not None:
            data = await asyncio.to_thread(write_whole, np.concatenate(sound), request.sound_format)
            message["audio"] = self._audio | {"data": as_base64(data), "transcript": message["content"]}
        choice = {"index": 0, "message": message, "finish_reason": self._reason(finished, stops)}
        return self._object("chat.completion", [choice], _usage(finished))

    async def _in_chunks(self, request: Completion, pieces: AsyncIterator[Piece], stops: StopFilter) -> None:
        async for piece in pieces:
            if not self._streaming:
                await self._delta({"role": "assistant", "content": ""})
            if isinstance(piece, Finished):
                await self._delta({"audio": self._audio} if request.spoken else {}, self._reason(piece, stops))
                if request.include_usage:
                    await self._chunk([], _usage(piece))
            elif isinstance(piece, Speech):
                await self._delta({"audio": {"data": as_base64(write_whole(piece.samples, "pcm"))}})
            elif isinstance(piece, ToolCall):
                await self._delta({"tool_calls": [{"index": len(self._calls), **self._note_call(piece)}]})
            elif request.spoken and "content" in piece:
                await self._delta(piece | {"audio": {"transcript": piece["content"]}})
            else:
                await self._delta(piece)

    def _note_call(self, call: ToolCall) -> Json:
        function = {"name": call.name, "arguments": call.arguments}
        self._calls.append({"id": new_id("call"), "type": "function", "function": function})
        return self._calls[-1]

    async def _delta(self, delta: Json, reason: str | None = None) -> None:
        await self._chunk([{"index": 0, "delta": delta, "finish_reason": reason}])

    async def _chunk(self, choices: list[Json], usage: Json | None = None) -> None:
        await self._stream_event(self._object("chat.completion.chunk", choices, usage))

    def _object(self, kind: str, choices: list[Json], usage: Json | None) -> Json:
        about = {"id": self._id, "object": kind, "created": self._created, "model": model_name(self._host.engine)}
        return about | {"choices": choices, "usage": usage}

    def _reason(self, finished: Finished, stops: StopFilter) -> str:
        if finished.reason == "length" and not stops.stopped:
            return "length"
        return "tool_calls" if self._calls else "stop"


async def _within_context(
    lease: Lease, options: Options, messages: list[Message], arguments: dict[str, Any], stops: StopFilter
) -> AsyncIterator[Piece]:
    """Where the context has no room for `max_tokens`, the context is the limit. The engine says so before any text."""
    limit = arguments["max_tokens"]
    if limit and limit < (lease.engine.settings.context or limit + 1):
        try:
            async for piece in _pieces(lease, options, messages, arguments, stops):
                yield piece
            return
        except ContextError:
            pass
    async for piece in _pieces(lease, options, messages, arguments | {"max_tokens": None}, stops):
        yield piece


async def _pieces(
    lease: Lease, options: Options, messages: list[Message], arguments: dict[str, Any], stops: StopFilter
) -> AsyncIterator[Piece]:
    live = await lease.begin(options, chat=True)
    lease.news()
    await live.ask(messages, **arguments)
    async for update in live.updates():
        event = update.event
        if isinstance(event, Text) and event.thought:
            yield {"reasoning_content": event.text}
        elif isinstance(event, Text) and not stops.stopped:
            if text := stops.add(event.text, final=event.final):
                yield {"content": text}
            if stops.stopped:
                live.interrupt()
        elif isinstance(event, Speech) or (isinstance(event, ToolCall) and not stops.stopped):
            yield event
        elif isinstance(event, Finished):
            yield event
            return
    raise RequestError(503, "the reply was cut off")


def _usage(finished: Finished) -> Json:
    return {
        "prompt_tokens": finished.prompt_tokens,
        "completion_tokens": finished.reply_tokens,
        "total_tokens": finished.prompt_tokens + finished.reply_tokens,
        "prompt_tokens_details": {"cached_tokens": finished.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": finished.thought_tokens},
    }
