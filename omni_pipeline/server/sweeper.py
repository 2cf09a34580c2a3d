"""Gives the memory of a large request back to the system."""

from __future__ import annotations

import asyncio
import ctypes
import gc
from collections.abc import Sequence

import psutil
from starlette.types import ASGIApp, Receive, Scope, Send

# These hold no media. They are polled while the models load, when a sweep would only hold up the load.
_POLLED_ROUTES = ("/health", "/v1/health", "/status", "/metrics")
_GROWTH_BYTES = 32 * 2**20
_DELAYS_S = (1, 4, 16)  # a request's threads hold its arrays until they stop, which on a busy host takes seconds


class Sweeper:
    """An error's traceback holds a request's arrays in a cycle, and the collector counts objects, not bytes.

    glibc then keeps what is freed, apart for each thread.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._process = psutil.Process()
        self._swept_bytes = self._resident()  # after the last sweep

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("path") in _POLLED_ROUTES:
            return await self._app(scope, receive, send)
        before = self._resident()
        try:
            await self._app(scope, receive, send)
        finally:
            resident = self._resident()
            usual = min(before, self._swept_bytes)
            if resident > usual + _GROWTH_BYTES:
                self._swept_bytes = resident  # so that the connections that end meanwhile ask for no more
                self._sweep_later(usual, _DELAYS_S)

    def _sweep_later(self, usual_bytes: int, delays_s: Sequence[float]) -> None:
        if delays_s:
            asyncio.get_running_loop().call_later(delays_s[0], self._sweep, usual_bytes, delays_s[1:])

    def _sweep(self, usual_bytes: int, delays_s: Sequence[float]) -> None:
        gc.collect()
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
            trim(0)
        self._swept_bytes = self._resident()
        if self._swept_bytes > usual_bytes + _GROWTH_BYTES:
            self._sweep_later(usual_bytes, delays_s)

    def _resident(self) -> int:
        return self._process.memory_info().rss
