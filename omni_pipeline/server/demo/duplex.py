"""A full-duplex session."""

from __future__ import annotations

import asyncio
import itertools
from collections import deque
from dataclasses import replace
from functools import partial

from omni_pipeline import Conversation, Decision, Dropped, Heard, Interrupted, Speech
from omni_pipeline.engine.overload import overload_notice
from omni_pipeline.events import INPUT_RATE
from omni_pipeline.server.demo.messages import BLIND, DuplexInput
from omni_pipeline.server.demo.order import Delta, Order
from omni_pipeline.server.demo.pacer import Pacer
from omni_pipeline.server.demo.socket import Backlog, DemoSocket, metrics
from omni_pipeline.server.lease import Lease
from omni_pipeline.server.live import Live, Update
from omni_pipeline.server.media import encode_sound
from omni_pipeline.server.wire import Json, until_closed

_REMEMBERED = 4096  # inputs whose ids can still be echoed
_CHARACTERS_PER_S = INPUT_RATE * 4 * 4 / 3  # of float32 in base64


class Duplex:
    def __init__(
        self, socket: DemoSocket, lease: Lease, live: Live, *, speech: bool, transcribe: bool, paced: bool
    ) -> None:
        assert isinstance(live.conversation, Conversation)
        self.prompt_tokens = live.conversation.prompt_tokens
        self._socket = socket
        self._lease = lease
        self._live = live
        self._transcribe = transcribe
        self._order = Order(speech=speech)
        self._paced = paced
        self._pacer = Pacer()
        self._sending = asyncio.Lock()  # one update's deltas go out together
        self._backlog = Backlog[tuple[int, DuplexInput]]()
        self._forced = 0  # the number of the latest input that forced listening
        self._ids: deque[tuple[int, Json]] = deque(maxlen=_REMEMBERED)  # by an input's first frame
        self._notices: set[str] = set()

    async def run(self) -> None:
        await until_closed(self._lease.closed, self._receive(), self._feed(), self._answer(), self._play())

    async def _receive(self) -> None:
        for number in itertools.count(1):
            step, size = await self._socket.receive(DuplexInput, "input.append", "input")
            self._lease.renew()
            self._pacer.note_input(len(step.audio) / _CHARACTERS_PER_S)
            if step.force_listen:  # now, not when the engine gets to it; the inputs before it are only listened to
                self._forced = number
                self._live.interrupt()
                self._pacer.clear()
            self._backlog.put((number, step), size)

    async def _feed(self) -> None:
        sees = "pictures" in self._lease.engine.abilities
        while True:
            number, step = await self._backlog.get()
            frame = await self._lease.in_thread(partial(step.frame, sees=sees))
            if step.video_frames and not sees and BLIND not in self._notices:
                self._notices.add(BLIND)
                # The Demo's pages show no notice, but they show this and go on.
                await self._socket.send("error", error={"code": "no_vision", "message": BLIND})
            ids = step.model_dump(include={"input_id", "response_id"}, exclude_none=True)
            if ids or self._ids:
                self._ids.append((self._live.frames + 1, ids))
            await self._live.push(replace(frame, force_listen=number <= self._forced), live=True)

    async def _answer(self) -> None:
        unsent: dict[str, float] = {}  # a decision to speak with no words has no delta, so its times go with the audio
        async for update in self._live.updates():
            event = update.event
            if isinstance(event, Decision) and event.state == "speak" and not event.text:
                unsent |= {stage: ms + unsent.get(stage, 0) for stage, ms in update.ms.items()}
            elif isinstance(event, Speech):
                update = replace(update, ms=unsent | update.ms)
                unsent = {}
            elif isinstance(event, Dropped):
                self._notices.add(overload_notice(event))
            elif isinstance(event, Heard) and self._transcribe:
                await self._socket.send("input.transcript", text=event.text)
            elif isinstance(event, Interrupted):
                self._pacer.clear()
            if isinstance(event, Speech) and self._paced:
                self._pacer.put(update)
            else:
                await self._send(update)

    async def _play(self) -> None:
        while True:
            await self._send(await self._pacer.wait())

    async def _send(self, update: Update) -> None:
        async with self._sending:
            for delta in self._order.add(update):
                await self._socket.send("response.output.delta", **self._fields(delta))

    def _fields(self, delta: Delta) -> Json:
        update = delta.update
        event = update.event
        dropped = {f"dropped_{what}": count for what, count in self._live.dropped.items()}
        fields: Json = {
            "kind": delta.kind,
            "response_id": None if delta.turn is None else f"{self._lease.id}_resp_{delta.turn + 1}",
            "metrics": metrics(update.ms, update.answered_ms, self._live.positions, update.tiles) | dropped,
            "notices": self._lease.news([*sorted(self._notices), *self._socket.notices]),
        }
        if isinstance(event, Speech):
            fields["audio"] = encode_sound(event.samples)
        elif delta.kind == "text":
            fields["text"] = event.text if isinstance(event, Decision) else ""
        elif isinstance(event, Interrupted):
            fields["interrupted"] = True
        return fields | next((ids for first, ids in reversed(self._ids) if first <= event.frame), {})
