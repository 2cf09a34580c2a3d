"""Gives the memory of a large request back to the system."""

from __future__ import annotations

import asyncio
import ctypes
import gc

import psutil
from starlette.types import ASGIApp, Receive, Scope, Send

_GROWTH_BYTES = 32 * 2**20
_DELAY_S = 1  # for the request's threads to stop


class Sweeper:
    """An error's traceback holds a request's arrays in a cycle, and the collector counts objects, not bytes.

    glibc then keeps what is freed, apart for each thread.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._process = psutil.Process()
        self._swept_bytes = self._resident()  # after the last sweep

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        before = self._resident()
        try:
            await self._app(scope, receive, send)
        finally:
            resident = self._resident()
            if resident > min(before, self._swept_bytes) + _GROWTH_BYTES:
                self._swept_bytes = resident  # so that the connections that end meanwhile ask for no more
                asyncio.get_running_loop().call_later(_DELAY_S, self._sweep)

    def _sweep(self) -> None:
        gc.collect()
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
            trim(0)
        self._swept_bytes = self._resident()

    def _resident(self) -> int:
        return self._process.memory_info().rss
