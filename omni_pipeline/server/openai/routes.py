"""The routes that OpenAI's clients call."""

from __future__ import annotations

import asyncio
import time

from fastapi import APIRouter, Request, Response, WebSocket

from omni_pipeline.server.errors import RequestError
from omni_pipeline.server.host import Host
from omni_pipeline.server.openai.common import model_name
from omni_pipeline.server.openai.completions import Answer
from omni_pipeline.server.openai.realtime.connection import serve_realtime
from omni_pipeline.server.openai.request import Completion
from omni_pipeline.server.wire import Json, parse


def openai_router(host: Host) -> APIRouter:
    router = APIRouter(prefix="/v1")
    started = int(time.time())

    async def served() -> Json:
        await host.ready()
        return {"id": model_name(host.engine), "object": "model", "created": started, "owned_by": "local"}

    @router.get("/models")
    async def models() -> Json:
        return {"object": "list", "data": [await served()]}

    @router.get("/models/{name:path}")
    async def model(name: str) -> Json:
        own = await served()
        if name != own["id"]:
            raise RequestError(404, f"this server has the model {own['id']}, not {name}")
        return own

    @router.post("/chat/completions")
    async def complete(request: Request) -> Response:
        body = await request.body()
        return Answer(host, await asyncio.to_thread(parse, Completion, body), len(body))

    @router.websocket("/realtime")
    async def realtime(socket: WebSocket) -> None:
        await serve_realtime(host, socket)

    return router
