"""A response that takes its turn: the conversation so far goes to the engine as one chat."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass

from omni_pipeline import ContextError, Finished, Heard, OmniError, Speech, Text, ToolCall
from omni_pipeline.server.errors import log_refusal, status_of
from omni_pipeline.server.lease import Lease
from omni_pipeline.server.live import Live
from omni_pipeline.server.openai.errors import error_object
from omni_pipeline.server.openai.realtime.config import RealtimeConfig
from omni_pipeline.server.openai.realtime.items import Item, Items
from omni_pipeline.server.openai.realtime.output import ResponseOutput, cancelled
from omni_pipeline.server.openai.realtime.prompt import as_messages
from omni_pipeline.server.openai.realtime.socket import RealtimeSocket
from omni_pipeline.server.openai.realtime.transcripts import writes_down
from omni_pipeline.server.openai.tools import tool_arguments
from omni_pipeline.server.wire import Json, until_closed

_WIND_DOWN_S = 0.5  # for the engine to count a cancelled response's tokens


@dataclass(frozen=True)
class Order:
    """What a response is to be."""

    config: RealtimeConfig
    metadata: Json | None = None
    cue: str | None = None  # its own instructions
    input: list[Item] | None = None  # in place of the conversation
    joins: bool = True  # its items are added to the conversation


class RealtimeResponse:
    def __init__(self, socket: RealtimeSocket, lease: Lease, items: Items, order: Order) -> None:
        self.output = ResponseOutput(socket, items if order.joins else None, order.config, order.metadata)
        self.joins = order.joins
        self.cancelled = ""  # why
        self.done = asyncio.Event()  # response.done has been sent
        self._socket = socket
        self._lease = lease
        self._items = items
        self._order = order
        self._asked: list[Item] | None = None
        self._live: Live | None = None
        self._given_up = asyncio.Event()
        self._calls: list[ToolCall] = []
        self._finished: Finished | None = None

    def cancel(self, reason: str) -> None:
        """Stop the reply. No delta is sent from here on."""
        self.cancelled = self.cancelled or reason
        if self._live:
            self._live.interrupt()
        asyncio.get_running_loop().call_later(_WIND_DOWN_S if self._live else 0, self._given_up.set)

    async def open(self) -> None:
        """Settle what it answers. Only the first call counts."""
        if self._asked is not None:
            return
        self._asked = list(self._items if self._order.input is None else self._order.input)
        await self.output.open()
        if not self._order.config.tools:
            await self.output.begin_message()

    async def run(self) -> Json:
        """Send all but response.done, and return what that holds."""
        await self.open()
        details = None
        try:
            await self._answer(self._asked or [])
        except OmniError as error:
            if status_of(error) >= 500:
                raise
            log_refusal("/v1/realtime", error)  # and no `error` event, after which some clients stop reading
            details = {"type": "failed", "error": error_object(error)}
        if self.cancelled:
            details = cancelled(self.cancelled)
        elif self._finished and self._finished.reason == "length":
            details = {"type": "incomplete", "reason": "max_output_tokens"}
        return await self.output.finish(details, self._finished, () if self.cancelled else self._calls)

    async def _answer(self, asked: list[Item]) -> None:
        """Where the context is full a third of the old items leave, so that the next prompts stay cached."""
        if writes_down(self._lease.engine):  # or it would transcribe the same sound again
            await until_closed(self._given_up, _transcripts(asked))
        bound = self._lease.reply_tokens
        limit: int | None = self._order.config.max_output_tokens or bound
        leaving: list[Item] = []
        while not self.cancelled:
            try:
                await self._chat([each for each in asked if each not in leaving], limit)
                break
            except ContextError:
                older = [each for each in asked[:-1] if each.role != "system" and each not in leaving]
                if limit and limit > bound:
                    limit = bound
                elif older:
                    leaving += older[: len(older) // 3 + 1]
                elif limit:
                    limit = None  # whatever room is left
                else:
                    raise
        for item in leaving:
            if self.joins and item in self._items:
                self._items.remove(item)
                await self._socket.send("conversation.item.deleted", item_id=item.id)

    async def _chat(self, items: list[Item], limit: int | None) -> None:
        config = self._order.config
        tools = tool_arguments(config.tools, config.tool_choice, config.parallel_tool_calls)
        with closing(await self._lease.begin(config.options(), chat=True)) as live:
            if self.cancelled:
                return
            await live.ask(as_messages(items, config.instructions, self._order.cue), max_tokens=limit, **tools)
            self._live = live
            if self.cancelled:
                live.interrupt()
            await until_closed(self._given_up, self._follow(live, items))

    async def _follow(self, live: Live, items: list[Item]) -> None:
        heard: list[str] = []
        async for update in live.updates():
            event = update.event
            self._lease.renew()
            if isinstance(event, Finished):
                self._finished = event
                _keep_words(items, heard)
                return
            if isinstance(event, Heard):
                heard.append(event.text)
            elif isinstance(event, ToolCall):
                self._calls.append(event)
            elif isinstance(event, Text) and not self.cancelled:
                await self.output.write(event.text)
            elif isinstance(event, Speech) and not self.cancelled:
                await self.output.speak(event.samples)


async def _transcripts(items: Sequence[Item]) -> None:
    for content in (each for item in items for each in item.content):
        if content.transcribed:
            await content.transcribed.wait()


def _keep_words(items: Sequence[Item], texts: list[str]) -> None:
    """Put the words that the engine heard in the place of their sound."""
    clips = [each for item in items for each in item.content if each.type == "input_audio" and each.array is not None]
    if not texts or not clips:
        return
    if len(texts) != len(clips):  # a silent clip gives no text and a long one several, so the last gets all
        texts = [""] * (len(clips) - 1) + [" ".join(texts)]
    for clip, text in zip(clips, texts, strict=True):
        clip.text = text
        clip.array = None
