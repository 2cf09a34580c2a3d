"""The routes that OpenAI's clients call."""

from __future__ import annotations

import asyncio
import time

from fastapi import APIRouter, Request, Response, WebSocket

from omni_pipeline.server.demo.link import Json
from omni_pipeline.server.errors import RequestError, parse
from omni_pipeline.server.host import Host
from omni_pipeline.server.openai.common import model_name
from omni_pipeline.server.openai.completions import Answer
from omni_pipeline.server.openai.realtime.call import take_call
from omni_pipeline.server.openai.request import Completion


def openai_router(host: Host) -> APIRouter:
    router, started = APIRouter(prefix="/v1"), int(time.time())

    async def served() -> Json:
        return {"id": model_name(await host.ready()), "object": "model", "created": started, "owned_by": "local"}

    @router.get("/models")
    async def models() -> Json:
        return {"object": "list", "data": [await served()]}

    @router.get("/models/{name:path}")
    async def model(name: str) -> Json:
        if name != (own := await served())["id"]:
            raise RequestError(404, f"this server has the model {own['id']}, not {name}")
        return own

    @router.post("/chat/completions")
    async def complete(request: Request) -> Response:
        return Answer(host, await asyncio.to_thread(parse, Completion, await request.body()))

    @router.websocket("/realtime")
    async def realtime(socket: WebSocket) -> None:
        await take_call(host, socket)

    return router
