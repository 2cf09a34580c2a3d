"""Events to and from the socket."""

from __future__ import annotations

import asyncio
import json
import logging
from typing import Any

from starlette.websockets import WebSocket, WebSocketDisconnect

from omni_pipeline.errors import OmniError
from omni_pipeline.server.demo.link import SEND_S, Json
from omni_pipeline.server.openai.common import error_object, new_id

_log = logging.getLogger(__name__)


class Line:
    def __init__(self, socket: WebSocket) -> None:
        self._socket = socket

    async def receive(self) -> Json:
        frame = await self._socket.receive()
        if frame["type"] == "websocket.disconnect":
            raise WebSocketDisconnect
        try:
            event = json.loads(frame.get("text") or "")
        except (ValueError, RecursionError):
            event = None
        if not isinstance(event, dict) or not isinstance(event.get("type"), str):
            raise OmniError("an event should be a text frame of JSON: an object with a type")
        return event

    async def send(self, kind: str, /, **fields: Any) -> None:
        try:
            async with asyncio.timeout(SEND_S):
                await self._socket.send_text(json.dumps({"type": kind, "event_id": new_id("event"), **fields}))
        except (TimeoutError, RuntimeError):
            raise WebSocketDisconnect from None

    async def refuse(self, error: Exception, event_id: object = None) -> None:
        body = error_object(error) | {"event_id": event_id if isinstance(event_id, str) else None}
        _log.warning("/v1/realtime: %s", body["message"], exc_info=not isinstance(error, OmniError))
        await self.send("error", error=body)
