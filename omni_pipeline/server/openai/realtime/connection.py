"""One client's connection, and what each of its events does."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from functools import partial

from pydantic import Field
from starlette.websockets import WebSocket, WebSocketDisconnect

from omni_pipeline import OmniError
from omni_pipeline.events import Floats
from omni_pipeline.server.errors import RequestError, status_of
from omni_pipeline.server.host import Host
from omni_pipeline.server.lease import Lease
from omni_pipeline.server.openai.common import read_pcm
from omni_pipeline.server.openai.realtime.config import Detection, RealtimeConfig, Wishes
from omni_pipeline.server.openai.realtime.items import Content, Item, Items, NewItem, require
from omni_pipeline.server.openai.realtime.listener import Listener
from omni_pipeline.server.openai.realtime.response import RealtimeResponse
from omni_pipeline.server.openai.realtime.socket import RealtimeSocket
from omni_pipeline.server.wire import IDLE_S, Json, SlowClientError, Wire, new_id, parse, until_closed


class SessionUpdate(Wire):
    session: Wishes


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
    response: Wishes = Wishes()


async def serve_realtime(host: Host, websocket: WebSocket) -> None:
    await websocket.accept("realtime" if "realtime" in websocket.scope.get("subprotocols", ()) else None)
    socket = RealtimeSocket(websocket)
    try:
        with closing(await host.lease(IDLE_S)) as lease:
            await lease.take_seat()
            connection = Connection(socket, lease, await lease.in_thread(Listener))
            await until_closed(lease.closed, connection.listen(), connection.respond())
        raise RequestError(503, f"the session was closed ({host.failure or lease.reason})")
    except WebSocketDisconnect:
        pass
    except Exception as fault:
        error = fault.refusal() if isinstance(fault, SlowClientError) else fault
        with suppress(WebSocketDisconnect, SlowClientError, RuntimeError):
            await socket.refuse(error)
            await websocket.close(1013 if status_of(error) == 409 else 1011)


class Connection:
    """A client's session. Its events are handled in order, and its responses run beside them, one at a time."""

    def __init__(self, socket: RealtimeSocket, lease: Lease, listener: Listener) -> None:
        self._socket = socket
        self._lease = lease
        self._listener = listener
        detection = Detection() if "sound" in lease.engine.abilities else None
        self._config = RealtimeConfig(spoken="speech" in lease.engine.abilities, detection=detection)
        self._items = Items()
        self._speech_id = new_id("item")  # of the item that the audio buffer will become
        self._response: RealtimeResponse | None = None
        self._waiting = asyncio.Queue[RealtimeResponse]()
        self._handlers: dict[str, Callable[[Json], Awaitable[None]]] = {
            "session.update": self._update,
            "input_audio_buffer.append": self._append,
            "input_audio_buffer.commit": lambda _: self._commit(self._listener.take()),
            "input_audio_buffer.clear": self._clear,
            "conversation.item.create": self._create,
            "conversation.item.retrieve": self._retrieve,
            "conversation.item.truncate": self._truncate,
            "conversation.item.delete": lambda event: self._delete(self._items.find(parse(Named, event).item_id)),
            "response.create": lambda event: self._begin(parse(Respond, event).response),
            "response.cancel": self._cancel,
        }

    async def listen(self) -> None:
        await self._send_session("session.created")
        while True:
            event: Json = {}
            try:
                event = await self._socket.receive()
                self._lease.renew()
                if event["type"] not in self._handlers:
                    raise OmniError(f"{event['type']} is not supported")
                await self._handlers[event["type"]](event)
            except OmniError as error:  # the session goes on, as the protocol has it
                await self._socket.refuse(error, event.get("event_id"))

    async def respond(self) -> None:
        while True:
            response = await self._waiting.get()
            result = await response.run()
            self._response = None
            await self._socket.send("response.done", response=result)
            self._waiting.task_done()

    async def _send_session(self, kind: str) -> None:
        await self._socket.send(kind, session=self._config.describe(self._lease.id, self._lease.engine))

    async def _update(self, event: Json) -> None:
        self._config = self._config.changed(parse(SessionUpdate, event).session, self._lease.engine)
        await self._send_session("session.updated")

    async def _append(self, event: Json) -> None:
        require(self._lease.engine, "sound")
        pcm = read_pcm(parse(Append, event).audio, "audio")
        detection = self._config.detection
        for ms, sound in await self._lease.in_thread(partial(self._listener.add, pcm, detect=detection is not None)):
            assert detection
            if sound is None:
                await self._socket.send("input_audio_buffer.speech_started", audio_start_ms=ms, item_id=self._speech_id)
                if detection.interrupt_response:
                    await self._stop("turn_detected")
            else:
                await self._socket.send("input_audio_buffer.speech_stopped", audio_end_ms=ms, item_id=self._speech_id)
                await self._commit(sound)
                if detection.create_response:
                    await self._waiting.join()
                    await self._begin(Wishes())

    async def _commit(self, sound: Floats) -> None:
        item = Item("user", [Content("input_audio", array=sound)], self._speech_id)
        self._speech_id = new_id("item")
        self._items.add(item)
        previous = self._items.before(item)
        await self._socket.send("input_audio_buffer.committed", item_id=item.id, previous_item_id=previous)
        await self._announce(item)

    async def _clear(self, _: Json) -> None:
        self._listener.clear()
        await self._socket.send("input_audio_buffer.cleared")

    async def _create(self, event: Json) -> None:
        create = parse(Create, event)
        item = await self._lease.in_thread(partial(create.item.read, self._lease.engine, self._lease.intake()))
        self._items.add(item, create.previous_item_id)
        await self._announce(item)

    async def _announce(self, item: Item) -> None:
        for kind in ("conversation.item.added", "conversation.item.done"):
            await self._socket.send(kind, previous_item_id=self._items.before(item), item=item.describe())
        while oldest := self._items.excess():
            await self._delete(oldest)

    async def _retrieve(self, event: Json) -> None:
        item = self._items.find(parse(Named, event).item_id)
        await self._socket.send("conversation.item.retrieved", item=item.describe())

    async def _truncate(self, event: Json) -> None:
        cut = parse(Truncate, event)
        item = self._items.find(cut.item_id)
        if item.status == "in_progress":
            await self._stop("client_cancelled")
        item.truncate(cut.audio_end_ms)
        await self._socket.send("conversation.item.truncated", **cut.model_dump())

    async def _delete(self, item: Item) -> None:
        self._items.remove(item)
        await self._socket.send("conversation.item.deleted", item_id=item.id)

    async def _begin(self, wishes: Wishes) -> None:
        if self._response:
            raise OmniError(f"response {self._response.id} is in progress; cancel it, or wait for response.done")
        config = self._config.changed(wishes, self._lease.engine)
        self._response = RealtimeResponse(self._socket, self._lease, self._items, config, wishes.metadata)
        await self._response.open()
        self._waiting.put_nowait(self._response)

    async def _cancel(self, event: Json) -> None:
        if not self._response or event.get("response_id") not in (None, self._response.id):
            raise OmniError("no such response is in progress")
        await self._stop("client_cancelled")

    async def _stop(self, reason: str) -> None:
        if self._response:
            self._response.cancel(reason)
        await self._waiting.join()
