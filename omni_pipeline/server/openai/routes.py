"""The routes that OpenAI's clients call."""

from __future__ import annotations

import time

from fastapi import APIRouter, Request, Response, WebSocket
from starlette.responses import JSONResponse

from omni_pipeline.server.host import Host
from omni_pipeline.server.openai.common import DUPLEX, model_name
from omni_pipeline.server.openai.completions import Answer
from omni_pipeline.server.openai.errors import ApiError, error_object
from omni_pipeline.server.openai.realtime.connection import serve_realtime
from omni_pipeline.server.openai.scribe import Scribe
from omni_pipeline.server.openai.speech import SpeechReply
from omni_pipeline.server.openai.transcriptions import TranscriptionReply
from omni_pipeline.server.wire import Json


def openai_router(host: Host) -> APIRouter:
    router = APIRouter(prefix="/v1")
    started = int(time.time())
    scribe = Scribe()

    async def served() -> dict[str, Json]:
        await host.ready()
        names = [model_name(host.engine)]
        if "duplex" in host.engine.abilities:
            names.append(names[0] + DUPLEX)
        return {name: {"id": name, "object": "model", "created": started, "owned_by": "local"} for name in names}

    @router.get("/models")
    async def models() -> Json:
        return {"object": "list", "data": list((await served()).values())}

    @router.get("/models/{name:path}")
    async def model(name: str) -> Response:
        own = await served()
        if name in own:
            return JSONResponse(own[name])
        error = ApiError(f"this server has {' and '.join(own)}, not {name}", "model_not_found", "model")
        return JSONResponse({"error": error_object(error)}, 404)

    @router.post("/chat/completions")
    async def complete(request: Request) -> Response:
        return Answer(host, await request.body())

    @router.post("/audio/speech")
    async def speak(request: Request) -> Response:
        return SpeechReply(host, await request.body())

    @router.post("/audio/transcriptions")
    async def transcribe(request: Request) -> Response:
        return TranscriptionReply(host, scribe, await request.form(max_files=1))

    @router.websocket("/realtime")
    async def realtime(socket: WebSocket) -> None:
        await serve_realtime(host, scribe, socket)

    return router
