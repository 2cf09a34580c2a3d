"""Carries a connection's ASGI messages between its client and one replica."""

from __future__ import annotations

import asyncio
import secrets
from contextlib import suppress
from urllib.parse import urlencode

from fastapi import FastAPI
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from starlette.requests import ClientDisconnect, HTTPConnection, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from starlette.websockets import WebSocketDisconnect

from omni_pipeline.server.access import KEY_PROTOCOL, Access
from omni_pipeline.server.app import add_guards, bare_app
from omni_pipeline.server.errors import RequestError, log_refusal
from omni_pipeline.server.replicas.farewell import farewell, refuse
from omni_pipeline.server.replicas.fleet import Fleet
from omni_pipeline.server.replicas.slot import Slot
from omni_pipeline.server.wire import SEND_S, SlowClientError

_CONVERSATIONS = {
    ("websocket", "/backend"),
    ("websocket", "/v1/realtime"),
    ("http", "/v1/chat/completions"),
    ("http", "/v1/audio/speech"),
    ("http", "/v1/audio/transcriptions"),
}
# Other headers, all of the query but its `model`, and a key among the subprotocols stay here: they can hold the token.
_PASSED_HEADERS = (b"content-type", b"openai-beta")
_PASSED = ("type", "asgi", "http_version", "method", "scheme", "path", "root_path")


def front_app(fleet: Fleet, access: Access) -> FastAPI:
    app = bare_app(fleet)
    app.add_middleware(Front, fleet=fleet)
    add_guards(app, access)
    return app


class Front:
    """Routes clients to replicas. The rest goes to `app`: the page, health and metrics."""

    def __init__(self, app: ASGIApp, fleet: Fleet) -> None:
        self._app = app
        self._fleet = fleet

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        try:
            if scope["type"] == "http":  # the whole body first, so that a slow upload holds no replica
                first = {"type": "http.request", "body": await Request(scope, receive).body()}
            else:
                first = dict(await receive())
            relay = Relay(self._fleet, scope, first, receive, send)
            if not await self._route(scope, relay):
                await self._app(scope, relay.replay, send)
        except RequestError as error:
            await refuse(scope, send, error)
        except ClientDisconnect:
            pass

    async def _route(self, scope: Scope, relay: Relay) -> bool:
        path = scope["path"]
        if (scope["type"], path) in _CONVERSATIONS:
            return await relay.run(await self._fleet.choose(relay.key, is_socket=scope["type"] == "websocket"))
        if scope["type"] != "http":
            return False
        if path.startswith("/v1/stream/"):
            raise RequestError(404, "/v1/stream/* is served by a single process only: start it without --replicas")
        if path.startswith("/v1/models"):
            running = await self._fleet.running()
            return await relay.run(running[0])
        if path.startswith("/sessions/"):
            for slot in await self._fleet.running():
                if slot.connections and await relay.run(slot, unless=404):
                    return True
        if path == "/metrics" and (number := HTTPConnection(scope).query_params.get("replica")) is not None:
            named = {str(index): each for index, each in enumerate(self._fleet.slots)}.get(number)
            if named is None or not named.up:
                raise RequestError(503 if named else 404, f"replica {number} is not running")
            return await relay.run(named)
        return False


class Relay:
    def __init__(self, fleet: Fleet, scope: Scope, first: Message, receive: Receive, send: Send) -> None:
        self.key = secrets.token_hex(16)
        self._fleet = fleet
        self._scope = scope
        self._first = first
        self._receive = receive
        self._send = send
        self._last: Message | None = None  # that the client was sent
        self._replayed = False

    async def replay(self) -> Message:
        if self._replayed:
            return await self._receive()
        self._replayed = True
        return self._first

    async def run(self, slot: Slot, unless: int = 0) -> bool:
        """Relay to the end. False if the replica answered with the status `unless`, which the client is not sent."""
        connected = asyncio.Event()
        down = asyncio.create_task(self._down(slot, connected, unless))
        tasks = [down, asyncio.create_task(self._up(slot, connected)), asyncio.create_task(self._lost(slot))]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            return (down if down in done else done.pop()).result()
        except (RayError, RayServeException, RequestError) as error:
            lost = RequestError(503, "the replica that held this conversation has failed; start another")
            with suppress(OSError, RuntimeError, WebSocketDisconnect):
                await farewell(self._scope, self._last, self._send, error if isinstance(error, RequestError) else lost)
        except TimeoutError:
            log_refusal(self._scope["path"], SlowClientError().refusal())
        except (OSError, RuntimeError):  # the client has gone
            pass
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            slot.connections.pop(self.key, None)
        return True

    async def _down(self, slot: Slot, connected: asyncio.Event, unless: int) -> bool:
        scope = {name: self._scope[name] for name in _PASSED if name in self._scope}
        scope["headers"] = [header for header in self._scope["headers"] if header[0] in _PASSED_HEADERS]
        offered = self._scope.get("subprotocols", ())
        scope["subprotocols"] = [each for each in offered if not each.startswith(KEY_PROTOCOL)]
        scope["query_string"] = urlencode({"model": HTTPConnection(self._scope).query_params.get("model", "")}).encode()
        messages = slot.handle.options(stream=True).connect.remote(self.key, scope, self._first)
        try:
            async for message in messages:
                connected.set()
                if message and message.get("status") == unless:
                    return False
                if message:
                    async with asyncio.timeout(SEND_S):
                        await self._send(message)
                    self._last = message
            return True
        finally:
            messages.cancel()

    async def _up(self, slot: Slot, connected: asyncio.Event) -> bool:
        """Pass on the client's messages. Each call is awaited, since Ray would not keep their order."""
        await connected.wait()
        while True:
            message = await self._receive()
            await slot.handle.deliver.remote(self.key, message)
            if message["type"].endswith(".disconnect"):
                await asyncio.sleep(SEND_S)  # the replica frees the seat, and then `_down` ends
                return True

    async def _lost(self, slot: Slot) -> bool:
        """Raise when the replica is gone: a call to one that has just died would wait for its successor."""
        while slot.up and self._fleet.state != "stopping":
            await asyncio.sleep(0.05)
        if slot.up:
            raise RequestError(503, "the server is stopping")
        raise RequestError(503, f"the replica that held this conversation has failed: {slot.status.failure}")
