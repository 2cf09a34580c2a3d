"""A full-duplex session."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Coroutine
from dataclasses import replace
from typing import Any

from omni_pipeline import Decision, Dropped, Heard, Interrupted, Speech
from omni_pipeline.engine.overload import overload_notice
from omni_pipeline.server.demo.link import Backlog, Json, Link, metrics
from omni_pipeline.server.demo.messages import BLIND, Step
from omni_pipeline.server.demo.order import Delta, Order
from omni_pipeline.server.errors import parse
from omni_pipeline.server.host import Session
from omni_pipeline.server.live import Live
from omni_pipeline.server.media import encode_sound

_REMEMBERED = 4096  # inputs whose ids can still be echoed


class Duplex:
    def __init__(self, link: Link, session: Session, live: Live, *, sees: bool, speech: bool, transcribe: bool):
        self._link, self._session, self._live = link, session, live
        self._sees, self._transcribe = sees, transcribe
        self._order = Order(speech)
        self._backlog = Backlog[tuple[int, Step]]()
        self._received = self._forced = 0  # inputs so far, and the latest that forced listening
        self._ids: deque[tuple[int, Json]] = deque(maxlen=_REMEMBERED)  # by an input's first frame
        self._notices: set[str] = set()

    def tasks(self) -> list[Coroutine[Any, Any, None]]:
        return [self._receive(), self._feed(), self._answer()]

    async def _receive(self) -> None:
        while True:
            data, size = await self._link.receive("input.append", "input")
            step = parse(Step, data)
            self._session.renew()
            self._received += 1
            if step.force_listen:  # now, not when the engine gets to it; the inputs before it are only listened to
                self._forced = self._received
                self._live.interrupt()
            self._backlog.put((self._received, step), size)

    async def _feed(self) -> None:
        while True:
            number, step = await self._backlog.get()
            frame = await asyncio.to_thread(step.frame, self._sees)
            if step.video_frames and not self._sees:
                self._notices.add(BLIND)
            ids = step.model_dump(include={"input_id", "response_id"}, exclude_none=True)
            if ids or self._ids:
                self._ids.append((self._live.frames + 1, ids))
            await self._live.push(replace(frame, force_listen=number <= self._forced), live=True)

    async def _answer(self) -> None:
        unsent: dict[str, float] = {}  # a decision to speak with no words has no delta, so its times go with the audio
        async for update in self._live.updates():
            if isinstance(update.event, Decision) and update.event.state == "speak" and not update.event.text:
                unsent |= {stage: ms + unsent.get(stage, 0) for stage, ms in update.ms.items()}
            elif isinstance(update.event, Speech):
                update, unsent = replace(update, ms=unsent | update.ms), {}
            if isinstance(update.event, Dropped):
                self._notices.add(overload_notice(update.event))
            if isinstance(update.event, Heard) and self._transcribe:
                await self._link.send("input.transcript", text=update.event.text)
            for delta in self._order.add(update):
                await self._link.send("response.output.delta", **self._fields(delta))

    def _fields(self, delta: Delta) -> Json:
        event = delta.update.event
        dropped = {f"dropped_{what}": count for what, count in self._live.dropped.items()}
        fields: Json = {
            "kind": delta.kind,
            "response_id": None if delta.turn is None else f"{self._session.id}_resp_{delta.turn + 1}",
            "metrics": metrics(delta.update, self._live.positions) | dropped,
            "notices": self._session.news(sorted(self._notices)),
        }
        if isinstance(event, Speech):
            fields["audio"] = encode_sound(event.samples)
        elif delta.kind == "text":
            fields["text"] = event.text if isinstance(event, Decision) else ""
        elif isinstance(event, Interrupted):
            fields["interrupted"] = True
        return fields | next((ids for first, ids in reversed(self._ids) if first <= event.frame), {})
