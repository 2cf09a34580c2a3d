"""One chat completion, whole or as a stream."""

from __future__ import annotations

import asyncio
import json
import logging
import time
from collections.abc import AsyncIterator, Sequence

import numpy as np
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from omni_pipeline import Finished, OmniError, Speech, Text
from omni_pipeline.server.demo.link import SEND_S, Json
from omni_pipeline.server.demo.routes import IDLE_S, until_closed
from omni_pipeline.server.errors import RequestError, status_of
from omni_pipeline.server.host import Host, Session
from omni_pipeline.server.openai.common import error_object, model_name, new_id
from omni_pipeline.server.openai.content import write_sound
from omni_pipeline.server.openai.request import Completion

_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
_log = logging.getLogger(__name__)


class StopFilter:
    """Passes text on up to the first stop string, and holds back what may become one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self._held = stops, ""
        self.stopped = False

    def add(self, text: str, final: bool) -> str:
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
    """The status waits for the first token, so that a prompt that does not fit is a 400 in a stream too."""

    def __init__(self, host: Host, request: Completion) -> None:
        super().__init__()
        self._host, self._request = host, request
        self._id, self._created = new_id("chatcmpl"), int(time.time())
        self._audio = {"id": new_id("audio"), "expires_at": self._created}  # nothing is kept
        self._stops = StopFilter(request.stop)
        self._streaming = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send = send
        try:
            body = await self._answer(receive)
        except Exception as error:
            body = {"error": error_object(error)}
            _log.warning("%s: %s", scope["path"], body["error"]["message"], exc_info=not isinstance(error, OmniError))
            self.status_code = status_of(error)
        # The engine is free by now, for a client that asks again at once.
        if self._streaming:
            await send({"type": "http.response.body", "body": _event(body or "[DONE]")})
        else:
            await JSONResponse(body, self.status_code)(scope, receive, send)

    async def _answer(self, receive: Receive) -> Json:
        """The body that is still to be sent."""
        request, body = self._request, list[Json]()

        async def work() -> None:
            events = self._events(session)
            body.append(await (self._stream(events) if request.stream else self._whole(events)))

        async def hang_up() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        with await self._host.claim(IDLE_S) as session:
            if request.spoken and "speech" not in self._host.engine.abilities:
                raise OmniError("this engine has no speech; leave audio out of modalities")
            await until_closed(session, [work(), hang_up()])
        if not body:
            raise RequestError(503, f"the reply was cut off ({session.reason})")
        return body[0]

    async def _events(self, session: Session) -> AsyncIterator[Json | Speech | Finished]:
        """Text comes as the fields of a message."""
        messages = await asyncio.to_thread(self._request.read)
        live = await session.begin(self._request.options(), chat=True)
        session.news()
        await live.ask(messages, **self._request.limits())
        async for update in live.updates():
            event = update.event
            session.renew()
            if isinstance(event, Text) and event.thought:
                yield {"reasoning_content": event.text}
            elif isinstance(event, Text) and not self._stops.stopped:
                if text := self._stops.add(event.text, event.final):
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
        body = _event(self._object("chat.completion.chunk", choices, usage))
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


def _event(data: Json | str) -> bytes:
    return f"data: {data if isinstance(data, str) else json.dumps(data)}\n\n".encode()
