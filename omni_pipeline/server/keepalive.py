"""Notices a client that has stopped reading its socket, or has fallen far behind."""

from __future__ import annotations

from typing import Any

from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol

from omni_pipeline.server.wire import STALLED

PING_S = 1  # a ping waits behind all that the client has not read, so its pong shows how far behind that is
_LINGER_S = 60  # for a slow client to read on, as far as the reason for its end


class WatchedSocket(WebSocketsSansIOProtocol):
    """Where uvicorn would drop the connection unexplained, this tells the application, which ends it with a reason."""

    def keepalive_timeout(self) -> None:
        if self.read_paused:  # the pong may be there, behind a message that the application has not taken yet
            self.pong_timer = self.loop.call_later(PING_S, self.keepalive_timeout)
            return
        self.pong_timer = None
        self.close_timeout = _LINGER_S
        self.transport.set_write_buffer_limits(2**31 - 1)
        self.writable.set()  # the goodbye must not wait for room
        message: Any = {"type": "websocket.receive", "bytes": b"", STALLED: True}
        self.queue.put_nowait(message)
