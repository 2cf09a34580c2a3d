"""An HTTP reply that may become a stream, and whose work stops when its client hangs up."""

from __future__ import annotations

import asyncio
from abc import ABC, abstractmethod
from contextlib import closing
from typing import ClassVar

from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from omni_pipeline.server.errors import RequestError, log_refusal, status_of
from omni_pipeline.server.host import Host
from omni_pipeline.server.lease import Lease
from omni_pipeline.server.openai.errors import error_object
from omni_pipeline.server.wire import SEND_S, Json, server_sent, until_closed

_EVENTS = "text/event-stream; charset=utf-8"


class HttpReply(Response, ABC):
    """Its status waits for the first piece, so that a request that does not fit is a 400 in a stream too."""

    _PROMPT: ClassVar[str | None] = None  # the field to blame when the context is full

    def __init__(self, host: Host) -> None:
        super().__init__()
        self._host = host
        self._streaming = ""  # the stream's media type, once it has begun

    @abstractmethod
    async def _work(self, lease: Lease) -> Response | bytes:
        """Return the whole reply, or the last bytes of the stream."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send = send
        try:
            rest = await self._unless_hung_up(receive)
        except Exception as error:
            log_refusal(scope["path"], error)
            body = {"error": error_object(error, self._PROMPT)}
            if self._streaming not in ("", _EVENTS):
                return  # sound has no place for an error, so the client sees the connection break
            rest = server_sent(body) if self._streaming else JSONResponse(body, status_of(error))
        # The seat is free by now, for a client that asks again at once.
        if isinstance(rest, Response):
            await rest(scope, receive, send)
        else:
            await send({"type": "http.response.body", "body": rest})

    async def _stream(self, data: bytes, media_type: str) -> None:
        if not self._streaming:
            headers = [(b"content-type", media_type.encode()), (b"cache-control", b"no-cache")]
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
            self._streaming = media_type
        try:
            async with asyncio.timeout(SEND_S):
                await self._send({"type": "http.response.body", "body": data, "more_body": True})
        except TimeoutError:
            raise RequestError(408, f"the client read nothing for {SEND_S} s") from None

    async def _stream_event(self, event: Json) -> None:
        await self._stream(server_sent(event), _EVENTS)

    async def _unless_hung_up(self, receive: Receive) -> Response | bytes:
        rest: Response | bytes | None = None

        async def work() -> None:
            nonlocal rest
            rest = await self._work(lease)

        async def hang_up() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        with closing(await self._host.lease()) as lease:
            await until_closed(lease.closed, work(), hang_up())
        if rest is None:
            raise RequestError(503, f"the reply was cut off ({lease.reason})")
        return rest
