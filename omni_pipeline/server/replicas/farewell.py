"""Tells a client, in its own protocol, that its replica is gone or that there is none."""

from __future__ import annotations

import json
import time

from starlette.requests import empty_receive
from starlette.types import Message, Scope, Send

from omni_pipeline.server.errors import RequestError, error_body, error_response
from omni_pipeline.server.wire import new_id, server_sent


async def refuse(scope: Scope, send: Send, error: RequestError) -> None:
    """Turn away a client that has been sent nothing yet."""
    if scope["type"] == "http":
        return await error_response(error)(scope, empty_receive, send)
    subprotocol = "realtime" if "realtime" in scope.get("subprotocols", ()) else None
    accept = {"type": "websocket.accept", "subprotocol": subprotocol}
    await send(accept)
    await farewell(scope, accept, send, error)


async def farewell(scope: Scope, last: Message | None, send: Send, error: RequestError) -> None:
    """End the reply with the error. `last` is the latest ASGI message that the client was sent."""
    body = error_body(error)
    if last is None:
        await refuse(scope, send, error)
    elif scope["type"] == "http":
        if last["type"] == "http.response.start" or last.get("more_body"):
            await send({"type": "http.response.body", "body": server_sent({"error": body})})
    elif last["type"] != "websocket.close":
        event: dict[str, object] = {"type": "error", "event_id": new_id("event"), "error": body}
        if scope["path"] == "/backend":
            event = {
                "type": "session.closed",
                "session_id": json.loads(last.get("text") or "{}").get("session_id", ""),
                "server_send_ts": time.time(),
                "reason": "backend_error",
                "diagnostic": {"message": body["message"]},
            }
        await send({"type": "websocket.send", "text": json.dumps(event)})
        await send({"type": "websocket.close", "code": 1011})
