"""A turn-based session. Every input holds the whole conversation, so each is a chat that queues for a seat."""

from __future__ import annotations

import itertools
import time
from collections import defaultdict
from functools import partial

import numpy as np

from omni_pipeline import Chat, ContextError, Finished, Heard, Message, OmniError, Options, Speech, Text
from omni_pipeline.events import Floats
from omni_pipeline.server.demo.messages import ChatInput
from omni_pipeline.server.demo.socket import Backlog, DemoSocket, metrics
from omni_pipeline.server.lease import Lease
from omni_pipeline.server.live import Live
from omni_pipeline.server.media import encode_sound
from omni_pipeline.server.wire import Json, until_closed


class TurnBased:
    def __init__(self, socket: DemoSocket, lease: Lease, options: Options, *, transcribe: bool) -> None:
        self._socket = socket
        self._lease = lease
        self._options = options
        self._transcribe = transcribe
        self._backlog = Backlog[tuple[ChatInput, int]]()

    async def run(self) -> None:
        await until_closed(self._lease.closed, self._receive(), self._answer_all())

    async def _receive(self) -> None:
        while True:
            question, size = await self._socket.receive(ChatInput, "input.append", "input")
            self._backlog.put((question, size), size)

    async def _answer_all(self) -> None:
        for number in itertools.count(1):
            await self._take_turn(*await self._backlog.get(), number)

    async def _take_turn(self, question: ChatInput, size: int, number: int) -> None:
        lease = self._lease
        sees = "pictures" in lease.engine.abilities
        if question.has_pictures and not sees:  # the answer would invent what they show
            raise OmniError("this engine has no vision, so it cannot take a picture or a video")
        await lease.take_seat(queued_bytes=size)
        intake = lease.intake()
        options, messages = await lease.in_thread(partial(question.read, self._options, intake, sees=sees))
        live = await lease.begin(options, chat=True)
        wanted = question.generation.max_new_tokens or lease.reply_tokens
        limit = await lease.in_thread(partial(self._bound, live, messages, wanted))
        await live.ask(messages, max_tokens=limit, thinking=question.enable_thinking)
        ids = {"input_id": question.input_id, "response_id": question.response_id or f"{lease.id}_resp_{number}"}
        await self._answer(live, ids, self._socket.notices + intake.notices, streaming=question.streaming)
        lease.leave_seat()

    def _bound(self, live: Live, messages: list[Message], wanted: int) -> int | None:
        """The bound on a reply, unless what is left of the context is the tighter one."""
        assert isinstance(live.conversation, Chat)
        try:
            live.conversation.check(messages, max_tokens=wanted)
        except ContextError:
            return None
        return wanted

    async def _answer(self, live: Live, ids: Json, notices: list[str], *, streaming: bool) -> None:
        words = thoughts = ""
        ms: defaultdict[str, float] = defaultdict(float)
        sound: list[Floats] = []
        tiles = 0
        began = time.monotonic()
        async for update in live.updates():
            event = update.event
            delta: Json = {}
            tiles += update.tiles
            for stage, each in update.ms.items():
                ms[stage] += each
            if isinstance(event, Text) and event.thought:
                thoughts += event.text
            elif isinstance(event, Text) and event.text:
                words += event.text
                delta = {"kind": "text", "text": event.text}
            elif isinstance(event, Speech) and not streaming:
                sound.append(event.samples)
            elif isinstance(event, Speech) and len(event.samples):
                delta = {"kind": "audio", "audio": encode_sound(event.samples)}
            elif isinstance(event, Heard) and self._transcribe:
                await self._socket.send("input.transcript", text=event.text)
            elif isinstance(event, Finished):
                whole = metrics(ms, 1000 * (time.monotonic() - began), live.positions, tiles)
                return await self._socket.send(
                    "response.done",
                    **ids,
                    text=words,
                    thoughts=thoughts or None,
                    audio=encode_sound(np.concatenate(sound)) if sound else None,
                    reason="turn_end",
                    finish_reason=event.reason,
                    metrics=whole | {"n_tokens": event.reply_tokens},
                    notices=self._lease.news(notices),
                )
            if delta and streaming:
                delta["metrics"] = metrics(update.ms, update.answered_ms)
                await self._socket.send("response.output.delta", **ids, **delta)
