"""A session's life: from `session.init` to `session.closed`, however it ends."""

from __future__ import annotations

import asyncio
import math
from contextlib import closing

from fastapi import APIRouter, Request, WebSocket
from starlette.websockets import WebSocketDisconnect

from omni_pipeline.server.demo.chat import TurnBased
from omni_pipeline.server.demo.duplex import Duplex
from omni_pipeline.server.demo.messages import SessionInit
from omni_pipeline.server.demo.socket import DemoSocket, metrics
from omni_pipeline.server.errors import RequestError, log_refusal, message_of, status_of
from omni_pipeline.server.host import Host
from omni_pipeline.server.lease import Lease
from omni_pipeline.server.wire import IDLE_S, Json, Reason, SlowClientError, parse

INIT_S = 30  # for the first message
_FAULTS = {409: ("backend_busy", 1013), 500: ("backend_error", 1011), 503: ("backend_error", 1011)}


def demo_router(host: Host) -> APIRouter:
    router = APIRouter()

    @router.websocket("/backend")
    async def backend(websocket: WebSocket) -> None:
        await websocket.accept()
        socket = DemoSocket(websocket)
        try:
            init = await _read_init(socket)
            await socket.meanwhile(host.ready())
            is_live = init.mode == "full_duplex"
            with closing(await host.lease(IDLE_S if is_live else math.inf)) as lease:
                if is_live:
                    await lease.take_seat()
                socket.session_id = lease.id
                await _serve(socket, host, lease, init)
            if host.failure:
                raise RequestError(503, f"the engine is dead: {host.failure}")
            await socket.goodbye(lease.reason, 1000)
        except WebSocketDisconnect:
            pass
        except Exception as fault:
            error = fault.refusal() if isinstance(fault, SlowClientError) else fault
            log_refusal("/backend", error)
            reason, code = _FAULTS.get(status_of(error), ("invalid_input", 1008))
            if isinstance(error, RequestError) and error.reason:
                reason = error.reason
            await socket.goodbye(reason, code, {"message": message_of(error)})

    @router.post("/sessions/{session_id}/close")
    async def close(session_id: str, request: Request) -> Json:
        body = parse(Reason, await request.body())
        if session_id not in host.leases:
            raise RequestError(404, "session not found")
        host.leases[session_id].close(body.reason or "client_closed")
        return {"ok": True, "session_id": session_id, "closed": True}

    return router


async def _read_init(socket: DemoSocket) -> SessionInit:
    try:
        async with asyncio.timeout(INIT_S):
            init, _ = await socket.receive(SessionInit, "session.init", "payload")
    except TimeoutError:
        raise RequestError(400, f"no session.init came within {INIT_S} s", reason="init_timeout") from None
    return init


async def _serve(socket: DemoSocket, host: Host, lease: Lease, init: SessionInit) -> None:
    mode = await socket.meanwhile(_open(socket, lease, init))
    await socket.send(
        "session.created",
        mode=init.mode,
        metrics=metrics({}),
        engine=host.about,
        prompt_length=mode.prompt_tokens if isinstance(mode, Duplex) else None,
        notices=lease.news([*init.notices(), *socket.notices]),
    )
    await mode.run()


async def _open(socket: DemoSocket, lease: Lease, init: SessionInit) -> Duplex | TurnBased:
    options = await lease.in_thread(init.options)
    if init.mode == "turn_based":
        return TurnBased(socket, lease, options, transcribe=init.transcribe)
    speech = "speech" in lease.engine.abilities and bool(options.settings.get("speech", True))
    # MiniCPM-o speaks one second for each second of input. The engine that can be talked over runs ahead.
    paced = init.pace and "vad" in lease.engine.describe()["stages"]
    return Duplex(socket, lease, await lease.begin(options), speech=speech, transcribe=init.transcribe, paced=paced)
