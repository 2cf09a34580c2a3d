"""The ASGI application: health, metrics, the page, and a router for each protocol."""

from __future__ import annotations

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from fastapi import FastAPI, Request
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.responses import FileResponse, JSONResponse, Response
from starlette.staticfiles import StaticFiles
from starlette.types import Scope

from omni_pipeline.errors import OmniError
from omni_pipeline.server.access import Access, Guard
from omni_pipeline.server.demo.routes import demo_router
from omni_pipeline.server.errors import RequestError, error_response, message_of
from omni_pipeline.server.host import Host
from omni_pipeline.server.openai.routes import openai_router
from omni_pipeline.server.service import Service
from omni_pipeline.server.stream.routes import stream_router
from omni_pipeline.server.sweeper import Sweeper

_PAGE = Path(__file__).parent / "page"
# Framed by another site, the page would let that site have the user's clicks.
_PAGE_POLICY = "default-src 'self'; img-src data:; frame-ancestors 'none'"
_NO_CACHE = {"Cache-Control": "no-cache"}  # or after an upgrade a browser may mix old scripts with new
_log = logging.getLogger(__name__)


class _PageFiles(StaticFiles):
    async def get_response(self, path: str, scope: Scope) -> Response:
        response = await super().get_response(path, scope)
        response.headers.update(_NO_CACHE)
        return response


def create_app(host: Host, access: Access, *, files: bool = True) -> FastAPI:
    """The application over one host. `files` adds /v1/stream/*, whose clients share this process's file system."""
    app = bare_app(host)
    add_guards(app, access)
    app.include_router(demo_router(host))
    app.include_router(openai_router(host))
    if files:
        app.include_router(stream_router(host, access))
    return app


def add_guards(app: FastAPI, access: Access) -> None:
    """Call it after adding any other middleware: the last one added is the first to see a client."""
    app.add_middleware(Sweeper)
    app.add_middleware(Guard, access=access)
    # Outside the guard, since a preflight carries no token, and a named page must be able to read a refusal.
    app.add_middleware(CORSMiddleware, allow_origins=access.origins, allow_methods=["*"], allow_headers=["*"])


def bare_app(service: Service) -> FastAPI:
    """The routes that need no engine. It has no guards yet."""

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        service.open()
        yield
        await service.close()

    app = FastAPI(lifespan=lifespan, openapi_url=None)
    for kind in (OmniError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _refuse)
    app.mount("/page", _PageFiles(directory=_PAGE))

    @app.get("/")
    async def page() -> Response:
        return FileResponse(_PAGE / "index.html", headers={"Content-Security-Policy": _PAGE_POLICY, **_NO_CACHE})

    @app.api_route("/health", methods=["GET", "HEAD"])
    @app.api_route("/v1/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        # "comni" is what llama-omni-server calls itself here.
        body = {"status": service.state, "engine": "comni"}
        return JSONResponse(body, 200 if service.state == "ok" else 503, {"X-Engine": "comni"})

    @app.api_route("/status", methods=["GET", "POST"])
    async def status() -> Response:
        body: dict[str, object] = {"status": service.state}
        if service.state == "ok":
            body |= {"engine": service.about, "free_seats": service.free_seats}
        return JSONResponse(body)

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return app


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return error_response(RequestError(error.status_code, f"{request.method} {request.url.path}: {error.detail}"))
    # The judge and Comni carry on after a refused prefill or decode, so the log may be the only sign.
    _log.warning("refused %s: %s", request.url.path, message_of(error))
    return error_response(error)
