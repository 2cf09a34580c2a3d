"""A turn-based session. Every input holds the whole conversation, so each is a chat of its own."""

from __future__ import annotations

import asyncio
import itertools
import time
from collections import defaultdict
from collections.abc import Coroutine
from contextlib import closing
from typing import Any

import numpy as np

from omni_pipeline import Engine, Finished, Heard, Options, Speech, Text
from omni_pipeline.events import Floats
from omni_pipeline.server.choices import reply_tokens
from omni_pipeline.server.demo.link import Backlog, Json, Link, metrics
from omni_pipeline.server.demo.messages import BLIND, Question
from omni_pipeline.server.errors import parse
from omni_pipeline.server.host import Session
from omni_pipeline.server.live import Live, Update
from omni_pipeline.server.media import encode_sound


class TurnBased:
    def __init__(self, link: Link, session: Session, engine: Engine, options: Options, *, transcribe: bool) -> None:
        self._link, self._session, self._engine, self._options = link, session, engine, options
        self._transcribe = transcribe
        self._backlog = Backlog[Question]()

    def tasks(self) -> list[Coroutine[Any, Any, None]]:
        return [self._receive(), self._answer_all()]

    async def _receive(self) -> None:
        while True:
            data, size = await self._link.receive("input.append", "input")
            self._backlog.put(parse(Question, data), size)
            self._session.renew()

    async def _answer_all(self) -> None:
        sees = "pictures" in self._engine.abilities
        for number in itertools.count(1):
            question = await self._backlog.get()
            options, messages = await asyncio.to_thread(question.read, self._options, sees)
            with closing(await self._session.begin(options, chat=True)) as live:
                limit = question.generation.max_new_tokens or reply_tokens(self._engine)
                await live.ask(messages, max_tokens=limit, thinking=question.enable_thinking)
                ids = {
                    "input_id": question.input_id,
                    "response_id": question.response_id or f"{self._session.id}_resp_{number}",
                }
                await self._answer(live, ids, question.streaming, [BLIND] * (question.has_pictures and not sees))

    async def _answer(self, live: Live, ids: Json, streaming: bool, notices: list[str]) -> None:
        words, thoughts, ms = "", "", defaultdict[str, float](float)
        sound: list[Floats] = []
        began = time.monotonic()
        async for update in live.updates():
            event, delta = update.event, {}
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
                await self._link.send("input.transcript", text=event.text)
            elif isinstance(event, Finished):
                whole = Update(event, ms, answered_ms=1000 * (time.monotonic() - began))
                return await self._link.send(
                    "response.done",
                    **ids,
                    text=words,
                    thoughts=thoughts or None,
                    audio=encode_sound(np.concatenate(sound)) if sound else None,
                    reason="turn_end",
                    finish_reason=event.reason,
                    metrics=metrics(whole, live.positions) | {"n_tokens": event.reply_tokens},
                    notices=self._session.news(notices),
                )
            if delta and streaming:
                await self._link.send("response.output.delta", **ids, **delta, metrics=metrics(update))
