"""Events to and from the socket."""

from __future__ import annotations

from typing import Any

from starlette.websockets import WebSocket

from omni_pipeline.errors import OmniError
from omni_pipeline.server.errors import log_refusal
from omni_pipeline.server.openai.errors import ApiError, error_object
from omni_pipeline.server.openai.realtime.beta import in_beta_terms, wants_beta
from omni_pipeline.server.wire import Json, new_id, receive_json, send_json

_NOT_AN_EVENT = "an event should be a text frame of JSON: an object with a type"


class RealtimeSocket:
    def __init__(self, socket: WebSocket) -> None:
        self._socket = socket
        self._beta = wants_beta(socket)

    async def receive(self) -> Json:
        try:
            event, _ = await receive_json(self._socket, _NOT_AN_EVENT)
        except OmniError:
            raise ApiError(_NOT_AN_EVENT, "invalid_json") from None
        if not isinstance(event, dict):
            raise ApiError(_NOT_AN_EVENT, "invalid_event")
        return event

    async def send(self, kind: str, /, **fields: Any) -> None:
        event = {"type": kind, "event_id": new_id("event"), **fields}
        if sent := in_beta_terms(event) if self._beta else event:
            await send_json(self._socket, sent)

    async def refuse(self, error: Exception, event_id: object = None) -> None:
        body = error_object(error) | {"event_id": event_id if isinstance(event_id, str) else None}
        log_refusal("/v1/realtime", error)
        await self.send("error", error=body)
