"""One chat completion, whole or as a stream."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import closing
from functools import partial

import numpy as np
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from omni_pipeline import Finished, OmniError, Speech, Text
from omni_pipeline.server.errors import RequestError, log_refusal, status_of
from omni_pipeline.server.host import Host
from omni_pipeline.server.lease import Lease
from omni_pipeline.server.openai.common import error_object, model_name, write_sound
from omni_pipeline.server.openai.request import Completion
from omni_pipeline.server.wire import SEND_S, Json, new_id, server_sent, until_closed

_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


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


class Answer(Response):
    """The reply. Its status waits for the first token, so that a prompt that does not fit is a 400 in a stream too."""

    def __init__(self, host: Host, request: Completion, size: int) -> None:
        super().__init__()
        self._size = size  # of the request, in bytes
        self._host = host
        self._request = request
        self._id = new_id("chatcmpl")
        self._created = int(time.time())
        self._audio = {"id": new_id("audio"), "expires_at": self._created}  # nothing is kept
        self._stops = StopFilter(request.stop)
        self._streaming = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send = send
        try:
            body = await self._answer(receive)
        except Exception as error:
            body = {"error": error_object(error)}
            log_refusal(scope["path"], error)
            self.status_code = status_of(error)
        # The seat is free by now, for a client that asks again at once.
        if self._streaming:
            await send({"type": "http.response.body", "body": server_sent(body or "[DONE]")})
        else:
            await JSONResponse(body, self.status_code)(scope, receive, send)

    async def _answer(self, receive: Receive) -> Json:
        """The body that is still to be sent."""
        body: Json | None = None

        async def work() -> None:
            nonlocal body
            await lease.take_seat(queued_bytes=self._size)
            respond = self._stream if self._request.stream else self._whole
            body = await respond(self._events(lease))

        async def hang_up() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        with closing(await self._host.lease()) as lease:
            if self._request.spoken and "speech" not in lease.engine.abilities:
                raise OmniError("this engine has no speech; leave audio out of modalities")
            await until_closed(lease.closed, work(), hang_up())
        if body is None:
            raise RequestError(503, f"the reply was cut off ({lease.reason})")
        return body

    async def _events(self, lease: Lease) -> AsyncIterator[Json | Speech | Finished]:
        """The reply's pieces. Text comes as the fields of a message."""
        messages = await lease.in_thread(partial(self._request.read, lease.intake()))
        live = await lease.begin(self._request.options(), chat=True)
        lease.news()
        await live.ask(messages, **self._request.limits())
        async for update in live.updates():
            event = update.event
            if isinstance(event, Text) and event.thought:
                yield {"reasoning_content": event.text}
            elif isinstance(event, Text) and not self._stops.stopped:
                if text := self._stops.add(event.text, final=event.final):
                    yield {"content": text}
                if self._stops.stopped:
                    live.interrupt()
            elif isinstance(event, Speech | Finished):
                yield event
                if isinstance(event, Finished):
                    return
        raise RequestError(503, "the reply was cut off")

    async def _whole(self, events: AsyncIterator[Json | Speech | Finished]) -> Json:
        message: Json = {"role": "assistant", "content": ""}
        sound = [np.empty(0, np.float32)]
        async for event in events:
            if isinstance(event, Speech):
                sound.append(event.samples)
            elif isinstance(event, Finished):
                finished = event
            else:
                message |= {name: message.get(name, "") + text for name, text in event.items()}
        if self._request.spoken:
            data = await asyncio.to_thread(write_sound, np.concatenate(sound), self._request.sound_format)
            message["audio"] = self._audio | {"data": data, "transcript": message["content"]}
        choice = {"index": 0, "message": message, "finish_reason": self._reason(finished)}
        return self._object("chat.completion", [choice], _usage(finished))

    async def _stream(self, events: AsyncIterator[Json | Speech | Finished]) -> Json:
        async for event in events:
            if not self._streaming:
                await self._send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
                self._streaming = True
                await self._delta({"role": "assistant", "content": ""})
            if isinstance(event, Finished):
                await self._delta({"audio": self._audio} if self._request.spoken else {}, self._reason(event))
                if self._request.include_usage:
                    await self._chunk([], _usage(event))
            elif isinstance(event, Speech):
                await self._delta({"audio": {"data": write_sound(event.samples)}})
            elif self._request.spoken and "content" in event:
                await self._delta(event | {"audio": {"transcript": event["content"]}})
            else:
                await self._delta(event)
        return {}

    async def _delta(self, delta: Json, reason: str | None = None) -> None:
        await self._chunk([{"index": 0, "delta": delta, "finish_reason": reason}])

    async def _chunk(self, choices: list[Json], usage: Json | None = None) -> None:
        body = server_sent(self._object("chat.completion.chunk", choices, usage))
        try:
            async with asyncio.timeout(SEND_S):
                await self._send({"type": "http.response.body", "body": body, "more_body": True})
        except TimeoutError:
            raise RequestError(408, f"the client read nothing for {SEND_S} s") from None

    def _object(self, kind: str, choices: list[Json], usage: Json | None) -> Json:
        about = {"id": self._id, "object": kind, "created": self._created, "model": model_name(self._host.engine)}
        return about | {"choices": choices, "usage": usage}

    def _reason(self, finished: Finished) -> str:
        return "length" if finished.reason == "length" and not self._stops.stopped else "stop"


def _usage(finished: Finished) -> Json:
    return {
        "prompt_tokens": finished.prompt_tokens,
        "completion_tokens": finished.reply_tokens,
        "total_tokens": finished.prompt_tokens + finished.reply_tokens,
        "prompt_tokens_details": {"cached_tokens": finished.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": finished.thought_tokens},
    }
