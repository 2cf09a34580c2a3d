"""One client's connection, and what each of its events does."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from functools import partial
from typing import Literal

from pydantic import Field
from starlette.websockets import WebSocket, WebSocketDisconnect

from omni_pipeline import OmniError
from omni_pipeline.server.errors import RequestError, status_of
from omni_pipeline.server.host import Host
from omni_pipeline.server.lease import Lease
from omni_pipeline.server.openai.common import require
from omni_pipeline.server.openai.errors import ApiError, blaming
from omni_pipeline.server.openai.realtime.config import Detection, RealtimeConfig
from omni_pipeline.server.openai.realtime.items import Item, Items
from omni_pipeline.server.openai.realtime.listener import Listener
from omni_pipeline.server.openai.realtime.new_item import NewItem
from omni_pipeline.server.openai.realtime.response import Order
from omni_pipeline.server.openai.realtime.socket import RealtimeSocket
from omni_pipeline.server.openai.realtime.transcripts import Transcripts, writes_down
from omni_pipeline.server.openai.realtime.turns import UserTurns
from omni_pipeline.server.openai.scribe import Scribe
from omni_pipeline.server.openai.sound import read_bare
from omni_pipeline.server.openai.tools import tool_arguments
from omni_pipeline.server.wire import IDLE_S, Json, SlowClientError, Wire, field_at, parse, until_closed


class SessionUpdate(Wire):
    session: Json


class Append(Wire):
    audio: str


class Create(Wire):
    item: NewItem
    previous_item_id: str | None = None


class Named(Wire):
    item_id: str


class Truncate(Named):
    content_index: int = Field(default=0, ge=0, le=0)
    audio_end_ms: int = Field(ge=0)


class Respond(Wire):
    response: Json = Field(default_factory=dict)
    instructions: str | None = field_at("response.instructions")
    metadata: dict[str, str] | None = field_at("response.metadata")
    conversation: Literal["auto", "none"] | None = field_at("response.conversation")
    input: list[NewItem] | None = field_at("response.input")


class Cancel(Wire):
    response_id: str | None = None


async def serve_realtime(host: Host, scribe: Scribe, websocket: WebSocket) -> None:
    await websocket.accept("realtime" if "realtime" in websocket.scope.get("subprotocols", ()) else None)
    socket = RealtimeSocket(websocket)
    try:
        with closing(await host.lease(IDLE_S)) as lease:
            await lease.take_seat()
            listener = await lease.in_thread(Listener)
            await Connection(socket, lease, scribe, listener, websocket.query_params.get("model")).run()
        raise RequestError(503, f"the session was closed ({host.failure or lease.reason})")
    except WebSocketDisconnect:
        pass
    except Exception as fault:
        error = fault.refusal() if isinstance(fault, SlowClientError) else fault
        with suppress(WebSocketDisconnect, SlowClientError, RuntimeError):
            await socket.refuse(error)
            await websocket.close(1013 if status_of(error) == 409 else 1011)


class Connection:
    """A client's session. Its events are handled in order; responses and transcripts are made beside them."""

    def __init__(
        self, socket: RealtimeSocket, lease: Lease, scribe: Scribe, listener: Listener, model: str | None
    ) -> None:
        engine = lease.engine
        self._socket = socket
        self._lease = lease
        self._scribe = scribe
        default = RealtimeConfig("speech" in engine.abilities, Detection() if "sound" in engine.abilities else None)
        self._config, refusals = default.changed({"model": model}, "session", engine)
        if refusals:
            raise refusals[0]
        self._items = Items()
        self._transcripts = Transcripts(socket, scribe, engine, self._items)
        self._turns = UserTurns(
            socket, lease, listener, self._items, self._transcripts, lambda: self._config, self._announce
        )
        self._duplex = self._turns.duplex
        self._responses = self._turns.responses
        self._handlers: dict[str, Callable[[Json], Awaitable[None]]] = {
            "session.update": self._update,
            "input_audio_buffer.append": self._append,
            "input_audio_buffer.commit": lambda _: self._turns.commit(),
            "input_audio_buffer.clear": lambda _: self._turns.clear(),
            "conversation.item.create": self._create,
            "conversation.item.retrieve": self._retrieve,
            "conversation.item.truncate": self._truncate,
            "conversation.item.delete": lambda event: self._delete(self._named(event, "delete")),
            "response.create": self._respond,
            "response.cancel": lambda event: self._responses.cancel(parse(Cancel, event).response_id),
        }

    async def run(self) -> None:
        await until_closed(self._lease.closed, self._listen(), self._responses.run(), self._transcripts.run())

    async def _listen(self) -> None:
        await self._send_session("session.created")
        while True:
            event: Json = {}
            try:
                event = await self._socket.receive()
                self._lease.renew()
                await self._handler(event.get("type"))(event)
            except OmniError as error:  # the session goes on, as the protocol has it
                await self._socket.refuse(error, event.get("event_id"))

    def _handler(self, kind: object) -> Callable[[Json], Awaitable[None]]:
        if not isinstance(kind, str):
            raise ApiError("an event should be JSON with a type", "invalid_event")
        if kind not in self._handlers:
            raise ApiError(f"{kind} is not supported; these are: {', '.join(self._handlers)}", "invalid_value", "type")
        return self._handlers[kind]

    async def _send_session(self, kind: str) -> None:
        await self._socket.send(kind, session=self._config.describe(self._lease.id, self._lease.engine))

    async def _changed(self, wishes: Json, where: str) -> tuple[RealtimeConfig, list[OmniError]]:
        return await self._lease.in_thread(partial(self._config.changed, wishes, where, self._lease.engine))

    async def _update(self, event: Json) -> None:
        old = self._config
        new, refusals = await self._changed(parse(SessionUpdate, event).session, "session")
        self._config = new
        if (new.instructions, new.options()) != (old.instructions, old.options()):
            self._duplex.stale = True
        if new.transcription and not (new.duplex and writes_down(self._lease.engine)):
            self._scribe.prepare()
        for refusal in refusals:
            await self._socket.refuse(refusal, event.get("event_id"))
        await self._send_session("session.updated")

    async def _append(self, event: Json) -> None:
        require(self._lease.engine, "sound", "audio")
        with blaming("audio"):
            await self._turns.append(read_bare(parse(Append, event).audio, self._config.input_format.kind, "audio"))

    async def _read(self, item: NewItem, where: str) -> Item:
        if item.type == "item_reference":
            return self._items.find(item.id or "", "invalid_value", f"{where}.id")
        kind = self._config.input_format.kind
        return await self._lease.in_thread(partial(item.read, where, self._lease.engine, self._lease.intake(), kind))

    async def _create(self, event: Json) -> None:
        create = parse(Create, event)
        item = await self._read(create.item, "item")
        if item.type == "function_call_output" and item.call_id not in {each.call_id for each in self._items}:
            raise ApiError(f"the conversation has no call {item.call_id}", "invalid_tool_call_id", "item.call_id")
        self._items.add(item, create.previous_item_id)
        await self._announce(item)
        if not self._config.duplex:
            return
        if item.is_camera_frame:  # a duplex model has seen the earlier ones, and needs them no more
            self._duplex.see(item)
            for earlier in [each for each in self._items if each.is_camera_frame and each is not item]:
                await self._delete(earlier)
        elif item.text:
            self._duplex.stale = True

    async def _announce(self, item: Item) -> None:
        for kind in ("conversation.item.added", "conversation.item.done"):
            await self._socket.send(kind, previous_item_id=self._items.before(item), item=item.describe())
        self._transcripts.request(item, self._config.transcription)
        while oldest := self._items.excess():
            await self._delete(oldest)

    def _named(self, event: Json, action: str) -> Item:
        return self._items.find(parse(Named, event).item_id, f"item_{action}_invalid_item_id")

    async def _retrieve(self, event: Json) -> None:
        await self._socket.send("conversation.item.retrieved", item=self._named(event, "retrieve").describe())

    async def _truncate(self, event: Json) -> None:
        cut = parse(Truncate, event)
        item = self._named(event, "truncate")
        await self._responses.stop_making(item)
        item.truncate(cut.audio_end_ms)
        await self._socket.send("conversation.item.truncated", **cut.model_dump())

    async def _delete(self, item: Item) -> None:
        if item in self._items:
            self._items.remove(item)
            await self._socket.send("conversation.item.deleted", item_id=item.id)

    async def _respond(self, event: Json) -> None:
        respond = parse(Respond, event)
        config, refusals = await self._changed(respond.response, "response")
        if refusals:
            raise refusals[0]
        tool_arguments(config.tools, config.tool_choice, config.parallel_tool_calls)
        given = None
        if respond.input is not None:
            given = [await self._read(item, f"response.input.{at}") for at, item in enumerate(respond.input)]
        joins = respond.conversation != "none"
        # LiveKit puts the session's instructions before a response's own.
        cue = (respond.instructions or "").removeprefix(self._config.instructions or "").strip()
        await self._responses.create(Order(config, respond.metadata, cue or None, given, joins))
