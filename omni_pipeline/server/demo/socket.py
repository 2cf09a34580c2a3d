"""The socket: JSON in, with a bounded backlog, and events out, with a bounded wait."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Coroutine
from contextlib import suppress
from itertools import islice
from typing import Any, Generic, TypeVar

from starlette.websockets import WebSocket, WebSocketDisconnect

from omni_pipeline.errors import OmniError
from omni_pipeline.server.access import MAX_MESSAGE_BYTES
from omni_pipeline.server.demo.spelling import unknown_fields
from omni_pipeline.server.errors import RequestError
from omni_pipeline.server.intake import POSITIONS_PER_TILE
from omni_pipeline.server.wire import Json, SlowClientError, W, parse, receive_json, send_json, until_closed

T = TypeVar("T")

MAX_BACKLOG_BYTES = 2 * MAX_MESSAGE_BYTES
_BYTES_PER_INPUT = 4096  # what an input costs us besides its text
_GOODBYE_S = 1
_MOST_NOTICES = 16
_NOT_JSON = "a message should be a text frame of JSON"
_METRICS = {
    "prefill_ms": ("vad", "vpm", "apm", "prefill"),
    "generate_ms": ("llm",),
    "cost_llm_ms": ("llm",),
    "cost_tts_ms": ("tts",),
    "cost_token2wav_ms": ("flow", "vocoder"),
}


class DemoSocket:
    def __init__(self, socket: WebSocket) -> None:
        self._socket = socket
        self._early = Backlog[tuple[object, int]]()
        self.session_id = ""
        self.notices: list[str] = []  # of the fields that have had no effect

    async def meanwhile(self, work: Coroutine[Any, Any, T]) -> T:
        """Do `work`, unless the client hangs up first. What it sends in that time is kept for `receive`."""
        results: list[T] = []

        async def finish() -> None:
            results.append(await work)

        async def keep() -> None:
            while True:
                message, size = await receive_json(self._socket, _NOT_JSON)
                self._early.put((message, size), size)

        await until_closed(asyncio.Event(), finish(), keep())
        return results[0]

    async def receive(self, model: type[W], kind: str, key: str) -> tuple[W, int]:
        """The next message, which must be of this type: what it holds under `key`, and its size."""
        message, size = await (self._early.get() if self._early else receive_json(self._socket, _NOT_JSON))
        if not isinstance(message, dict) or message.get("type") != kind:
            refusal = f"this message should be an object of type {kind}"
            raise RequestError(400, refusal, reason="unexpected_message_type")
        if not isinstance(message.setdefault(key, {}), dict):
            raise OmniError(f"{key} should be a JSON object")
        if len(self.notices) < _MOST_NOTICES:
            found = islice(unknown_fields(message, key, model), _MOST_NOTICES)
            self.notices = list(dict.fromkeys([*self.notices, *found]))[:_MOST_NOTICES]
        return parse(model, message[key]), size

    async def send(self, kind: str, /, **fields: Any) -> None:
        """Send an event. Fields that are None or empty lists are left out, but for `audio`."""
        given = {name: value for name, value in fields.items() if value not in (None, []) or name == "audio"}
        event = {"type": kind, "session_id": self.session_id, "server_send_ts": time.time(), **given}
        await send_json(self._socket, event)

    async def goodbye(self, reason: str, code: int, diagnostic: Json | None = None) -> None:
        """Send `session.closed` and hang up. Free the seat first: the Demo's worker counts on that."""
        with suppress(WebSocketDisconnect, SlowClientError, RuntimeError, TimeoutError):
            async with asyncio.timeout(_GOODBYE_S):
                await self.send("session.closed", reason=reason, diagnostic=diagnostic)
                await self._socket.close(code)


class Backlog(Generic[T]):
    """Inputs that wait. The socket is read whatever their number, so that pings and a forced listen get through."""

    def __init__(self) -> None:
        self._inputs: asyncio.Queue[tuple[T, int]] = asyncio.Queue()
        self._bytes = 0

    def __len__(self) -> int:
        return self._inputs.qsize()

    def put(self, item: T, size: int) -> None:
        self._bytes += size + _BYTES_PER_INPUT
        if self._bytes > MAX_BACKLOG_BYTES:
            message = f"over {MAX_BACKLOG_BYTES >> 20} MiB of input waits for the engine"
            raise RequestError(400, message, reason="overloaded")
        self._inputs.put_nowait((item, size))

    async def get(self) -> T:
        item, size = await self._inputs.get()
        self._bytes -= size + _BYTES_PER_INPUT
        return item


def metrics(stage_ms: dict[str, float], answered_ms: float | None = None, positions: int = 0, tiles: int = 0) -> Json:
    """The Demo's keys, and our own `stage_ms`."""
    ms = dict(stage_ms)
    result: Json = {"backend": "omni_pipeline"}
    if positions:
        result["kv_cache_length"] = positions
    if tiles:
        result["vision_slices"] = tiles
        result["vision_tokens"] = tiles * POSITIONS_PER_TILE
    for key, stages in _METRICS.items():
        if any(stage in ms for stage in stages):
            result[key] = round(sum(ms.get(stage, 0) for stage in stages), 3)
    if answered_ms is not None:
        result["wall_clock_ms"] = round(answered_ms, 3)
    if "prefill" in ms:
        ms["llm"] = ms.get("llm", 0) + ms.pop("prefill")
    if ms:
        result["stage_ms"] = {stage: round(each, 3) for stage, each in ms.items()}
    return result
