"""A session's life: from `session.init` to `session.closed`, however it ends."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Coroutine, Iterable
from contextlib import suppress
from typing import Any

from fastapi import APIRouter, Request, WebSocket
from starlette.websockets import WebSocketDisconnect

from omni_pipeline.errors import OmniError
from omni_pipeline.events import INPUT_RATE
from omni_pipeline.server.demo.chat import TurnBased
from omni_pipeline.server.demo.duplex import Duplex
from omni_pipeline.server.demo.link import Json, Link, ProtocolError, metrics
from omni_pipeline.server.demo.messages import Init
from omni_pipeline.server.errors import RequestError, Wire, error_body, parse, status_of
from omni_pipeline.server.host import Host, Session

INIT_S = 30  # for the first message
IDLE_S = 300  # without input, after which the session gives way to another client
_GOODBYE_S = 1
_FAULTS = {409: ("backend_busy", 1013), 500: ("backend_error", 1011), 503: ("backend_error", 1011)}
_log = logging.getLogger(__name__)


class Close(Wire):
    reason: str | None = None


def backend_router(host: Host) -> APIRouter:
    router = APIRouter()

    @router.websocket("/backend")
    async def backend(socket: WebSocket) -> None:
        await socket.accept()
        link = Link(socket)
        try:
            init = await _read_init(link)
            with await host.claim(IDLE_S) as session:
                link.session_id = session.id
                await _serve(link, host, session, init)
            if host.failure:
                raise RequestError(503, f"the engine is dead: {host.failure}")
            await _goodbye(link, session.reason, 1000)
        except WebSocketDisconnect:
            pass
        except Exception as error:
            message = error_body(error)["message"]
            _log.warning("/backend: %s", message, exc_info=not isinstance(error, OmniError))
            reason, code = _FAULTS.get(status_of(error), ("invalid_input", 1008))
            await _goodbye(link, getattr(error, "reason", reason), code, {"message": message})

    @router.post("/sessions/{session_id}/close")
    async def close(session_id: str, request: Request) -> Json:
        body = parse(Close, await request.body())
        if not host.session or host.session.id != session_id:
            raise RequestError(404, "session not found")
        host.session.close(body.reason or "client_closed")
        return {"ok": True, "session_id": session_id, "closed": True}

    return router


async def _read_init(link: Link) -> Init:
    try:
        async with asyncio.timeout(INIT_S):
            return parse(Init, (await link.receive("session.init", "payload"))[0])
    except TimeoutError:
        raise ProtocolError("init_timeout", f"no session.init came within {INIT_S} s") from None


async def _serve(link: Link, host: Host, session: Session, init: Init) -> None:
    options, engine = await asyncio.to_thread(init.options), host.engine
    sees = "pictures" in engine.abilities
    mode: Duplex | TurnBased
    if init.mode == "full_duplex":
        speech = "speech" in engine.abilities and bool(options.settings.get("speech", True))
        mode = Duplex(link, session, await session.begin(options), sees=sees, speech=speech, transcribe=init.transcribe)
    else:
        mode = TurnBased(link, session, engine, options, transcribe=init.transcribe)
    about = {
        "name": host.description["engine"],
        "stages": list(host.description["stages"]),
        "frame_ms": 1000 * host.description["frame_samples"] // INPUT_RATE,
        "vision": sees,
    }
    notices = session.news(init.notices())
    await link.send("session.created", mode=init.mode, metrics=metrics(), engine=about, notices=notices)
    await until_closed(session, mode.tasks())


async def until_closed(session: Session, work: Iterable[Coroutine[Any, Any, None]]) -> None:
    """Raise the first fault, unless it only follows from the closing."""
    tasks = [asyncio.create_task(each) for each in (*work, session.closed.wait())]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in () if session.closed.is_set() else done:
            task.result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def _goodbye(link: Link, reason: str, code: int, diagnostic: Json | None = None) -> None:
    """The engine is free by now: the Demo's worker counts on that as soon as it reads this."""
    with suppress(WebSocketDisconnect, RuntimeError, TimeoutError):
        async with asyncio.timeout(_GOODBYE_S):
            await link.send("session.closed", reason=reason, diagnostic=diagnostic)
            await link.socket.close(code)
