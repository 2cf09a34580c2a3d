"""The listening socket and the process's life, for `serve`."""

from __future__ import annotations

import asyncio
import os
import signal
import socket
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from fastapi import FastAPI

from omni_pipeline.errors import OmniError
from omni_pipeline.server.access import MAX_MESSAGE_BYTES
from omni_pipeline.server.keepalive import PING_S, WatchedSocket
from omni_pipeline.server.service import Service
from omni_pipeline.server.wire import SEND_S

_GOODBYE_S = 0.1  # for `session.closed` to go out
_UNREAD_MS = 120_000  # after which the kernel drops a connection that takes none of what waits for it
_DRAIN_S = 1  # for replies under way, once the server stops


def listen(address: str, port: int) -> socket.socket:
    """Take the port, before the models load, so that one in use costs no time. A restart can reuse it at once."""
    try:
        listener = socket.create_server((address, port), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
    except (OSError, OverflowError) as error:
        number = getattr(error, "errno", None) or 0  # negative for a name that cannot be resolved
        cause = os.strerror(number) if number > 0 else error
        raise OmniError(f"cannot listen on {address} port {port}: {cause}") from None
    # Each connection inherits these.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _UNREAD_MS)
    return listener


async def serve(app: FastAPI, service: Service, listener: socket.socket) -> None:
    """Return after SIGTERM or SIGINT, or when the engine has died."""
    config = uvicorn.Config(
        app,
        log_level="error",
        access_log=False,  # a URL can hold the token
        proxy_headers=False,
        timeout_keep_alive=75,  # longer than clients keep a connection, or they may reuse one as it closes
        timeout_graceful_shutdown=_DRAIN_S,
        ws=WatchedSocket,
        ws_ping_interval=PING_S,
        ws_ping_timeout=SEND_S,
        ws_max_size=MAX_MESSAGE_BYTES,
        ws_per_message_deflate=False,  # the CPUs belong to the stages
    )
    server = _Server(config)
    loop = asyncio.get_running_loop()

    def stop() -> None:
        service.stop()
        loop.call_later(_GOODBYE_S, setattr, server, "should_exit", True)

    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, stop)
    watcher = asyncio.create_task(service.died.wait())
    watcher.add_done_callback(lambda _: stop())
    await server.serve([listener])


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leave the signals to `serve`, which must tell the client before uvicorn drops its socket."""
        yield
