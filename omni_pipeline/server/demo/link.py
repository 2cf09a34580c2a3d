"""The socket: JSON in, with a bounded backlog, and events out, with a bounded wait."""

from __future__ import annotations

import asyncio
import json
import time
from typing import Any, Generic, TypeVar

from starlette.websockets import WebSocket, WebSocketDisconnect

from omni_pipeline.errors import OmniError
from omni_pipeline.server.access import MAX_MESSAGE_BYTES
from omni_pipeline.server.live import Update

Json = dict[str, Any]
T = TypeVar("T")

SEND_S = 20  # a client that takes nothing for this long has gone
MAX_BACKLOG_BYTES = 2 * MAX_MESSAGE_BYTES
_BYTES_PER_INPUT = 4096  # what an input costs us besides its text
_METRICS = {
    "prefill_ms": ("vad", "vpm", "apm", "prefill"),
    "generate_ms": ("llm",),
    "cost_llm_ms": ("llm",),
    "cost_tts_ms": ("tts",),
    "cost_token2wav_ms": ("flow", "vocoder"),
}


class ProtocolError(OmniError):
    """A fault with a `reason` of its own for `session.closed`."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason


class Link:
    def __init__(self, socket: WebSocket) -> None:
        self.socket = socket
        self.session_id = ""

    async def receive(self, kind: str, key: str) -> tuple[object, int]:
        """The next message, which must be of this type: what it holds under `key`, and its size."""
        frame = await self.socket.receive()
        if frame["type"] == "websocket.disconnect":
            raise WebSocketDisconnect
        text = frame.get("text") or ""
        try:
            message = json.loads(text)
        except (ValueError, RecursionError):
            raise ProtocolError("invalid_json", "a message should be a text frame of JSON") from None
        if not isinstance(message, dict) or message.get("type") != kind:
            raise ProtocolError("unexpected_message_type", f"this message should be an object of type {kind}")
        if not isinstance(message.setdefault(key, {}), dict):
            raise OmniError(f"{key} should be a JSON object")
        return message[key], len(text)

    async def send(self, kind: str, /, **fields: Any) -> None:
        """Fields that are None or empty lists are left out, but for `audio`."""
        given = {name: value for name, value in fields.items() if value not in (None, []) or name == "audio"}
        event = {"type": kind, "session_id": self.session_id, "server_send_ts": time.time(), **given}
        try:
            async with asyncio.timeout(SEND_S):
                await self.socket.send_text(json.dumps(event))
        except (TimeoutError, RuntimeError):
            raise WebSocketDisconnect from None


class Backlog(Generic[T]):
    """Inputs that wait. The socket is read whatever their number, so that pings and a forced listen get through."""

    def __init__(self) -> None:
        self._inputs: asyncio.Queue[tuple[T, int]] = asyncio.Queue()
        self._bytes = 0

    def put(self, item: T, size: int) -> None:
        self._bytes += size + _BYTES_PER_INPUT
        if self._bytes > MAX_BACKLOG_BYTES:
            raise ProtocolError("overloaded", f"over {MAX_BACKLOG_BYTES >> 20} MiB of input waits for the engine")
        self._inputs.put_nowait((item, size))

    async def get(self) -> T:
        item, size = await self._inputs.get()
        self._bytes -= size + _BYTES_PER_INPUT
        return item


def metrics(update: Update | None = None, positions: int = 0) -> Json:
    """The Demo's keys, and our own `stage_ms`."""
    ms = dict(update.ms) if update else {}
    result: Json = {"backend": "omni_pipeline"} | ({"kv_cache_length": positions} if positions else {})
    for key, stages in _METRICS.items():
        if any(stage in ms for stage in stages):
            result[key] = round(sum(ms.get(stage, 0) for stage in stages), 3)
    if update and update.answered_ms is not None:
        result["wall_clock_ms"] = round(update.answered_ms, 3)
    if "prefill" in ms:
        ms["llm"] = ms.get("llm", 0) + ms.pop("prefill")
    return result | ({"stage_ms": {stage: round(each, 3) for stage, each in ms.items()}} if ms else {})
