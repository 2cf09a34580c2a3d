"""Events to and from the socket."""

from __future__ import annotations

from typing import Any

from starlette.websockets import WebSocket

from omni_pipeline.errors import OmniError
from omni_pipeline.server.errors import log_refusal
from omni_pipeline.server.openai.common import error_object
from omni_pipeline.server.wire import Json, new_id, receive_json, send_json

_NOT_AN_EVENT = "an event should be a text frame of JSON: an object with a type"


class RealtimeSocket:
    def __init__(self, socket: WebSocket) -> None:
        self._socket = socket

    async def receive(self) -> Json:
        event, _ = await receive_json(self._socket, _NOT_AN_EVENT)
        if not isinstance(event, dict) or not isinstance(event.get("type"), str):
            raise OmniError(_NOT_AN_EVENT)
        return event

    async def send(self, kind: str, /, **fields: Any) -> None:
        await send_json(self._socket, {"type": kind, "event_id": new_id("event"), **fields})

    async def refuse(self, error: Exception, event_id: object = None) -> None:
        body = error_object(error) | {"event_id": event_id if isinstance(event_id, str) else None}
        log_refusal("/v1/realtime", error)
        await self.send("error", error=body)
