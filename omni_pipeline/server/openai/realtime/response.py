"""One response, from response.created to response.done."""

from __future__ import annotations

from contextlib import closing
from typing import Any

from omni_pipeline import ContextError, Finished, Heard, Message, OmniError, Options, Speech, Text
from omni_pipeline.events import INPUT_RATE
from omni_pipeline.server.errors import status_of
from omni_pipeline.server.lease import Lease
from omni_pipeline.server.live import Live
from omni_pipeline.server.openai.common import PCM_RATE, error_object, write_sound
from omni_pipeline.server.openai.realtime.config import RealtimeConfig
from omni_pipeline.server.openai.realtime.items import Content, Item, Items
from omni_pipeline.server.openai.realtime.socket import RealtimeSocket
from omni_pipeline.server.wire import Json, new_id


class RealtimeResponse:
    def __init__(
        self, socket: RealtimeSocket, lease: Lease, items: Items, config: RealtimeConfig, metadata: Json | None
    ) -> None:
        self.id = new_id("resp")
        self.item = Item("assistant", [], status="in_progress")
        self._socket = socket
        self._lease = lease
        self._items = items
        self._config = config
        self._metadata = metadata
        self._content = Content("output_audio" if config.spoken else "output_text", "")
        self._limit = lease.reply_tokens if config.max_output_tokens == "inf" else config.max_output_tokens
        self._asked = [each for each in items if each.message().content]
        if not self._asked:
            raise OmniError("there is nothing to answer; commit audio or create an item first")
        self._live: Live | None = None
        self._cancelled = ""

    def cancel(self, reason: str) -> None:
        """Stop the reply. No delta is sent from here on."""
        self._cancelled = self._cancelled or reason
        if self._live:
            self._live.interrupt()

    async def open(self) -> None:
        self._items.add(self.item)
        await self._socket.send("response.created", response=self._describe("in_progress", output=[]))
        await self._send_item("added")
        self.item.content.append(self._content)
        await self._send("response.content_part.added", part=self._part())

    async def run(self) -> Json:
        """Send all but response.done, and return what that holds."""
        finished = None
        details: Json = {}
        try:
            finished = await self._answer()
        except OmniError as error:
            if status_of(error) >= 500:
                raise
            await self._socket.refuse(error)
            details = {"type": "failed", "error": error_object(error)}
        if self._cancelled:
            details = {"type": "cancelled", "reason": self._cancelled}
        elif finished and finished.reason == "length":
            details = {"type": "incomplete", "reason": "max_output_tokens"}
        self.item.status = "incomplete" if details else "completed"
        if self._config.spoken:
            await self._send("response.output_audio.done")
            await self._send("response.output_audio_transcript.done", transcript=self._content.text)
        else:
            await self._send("response.output_text.done", text=self._content.text)
        await self._send("response.content_part.done", part=self._part())
        await self._send_item("done")
        status = details.get("type", "completed")
        usage = _usage(finished) if finished else None
        return self._describe(status, status_details=details or None, output=[self.item.describe()], usage=usage)

    async def _answer(self) -> Finished | None:
        """Reply. Where the context is full a third of the old items leave, so that the next prompts stay cached."""
        leaving: list[Item] = []
        while True:
            try:
                finished = await self._chat([each for each in self._asked if each not in leaving])
            except ContextError:
                older = [each for each in self._asked[:-1] if each.role != "system" and each not in leaving]
                if not older:
                    raise
                leaving += older[: len(older) // 3 + 1]
                continue
            for item in leaving:
                if item in self._items:
                    self._items.remove(item)
                    await self._socket.send("conversation.item.deleted", item_id=item.id)
            return finished

    async def _chat(self, items: list[Item]) -> Finished | None:
        system = [Message("system", self._config.instructions)] if self._config.instructions else []
        options = Options(settings={"speech": self._config.spoken})
        heard: list[str] = []
        with closing(await self._lease.begin(options, chat=True)) as live:
            if self._cancelled:
                return None
            await live.ask([*system, *(each.message() for each in items)], max_tokens=self._limit)
            self._live = live
            if self._cancelled:
                live.interrupt()
            async for update in live.updates():
                event = update.event
                self._lease.renew()
                if isinstance(event, Finished):
                    return event
                if isinstance(event, Heard):
                    heard.append(event.text)
                elif isinstance(event, Text) and heard:
                    await self._transcribed(items, heard)
                    heard = []
                if not self._cancelled:
                    await self._deliver(event)
        return None

    async def _deliver(self, event: object) -> None:
        if isinstance(event, Text) and event.text:
            self._content.text = f"{self._content.text}{event.text}"
            kind = "response.output_audio_transcript.delta" if self._config.spoken else "response.output_text.delta"
            await self._send(kind, delta=event.text)
        elif isinstance(event, Speech):
            self.item.samples += len(event.samples)
            for at in range(0, len(event.samples), PCM_RATE):  # clients limit a message's size
                await self._send("response.output_audio.delta", delta=write_sound(event.samples[at : at + PCM_RATE]))

    async def _transcribed(self, items: list[Item], texts: list[str]) -> None:
        """Put each clip's words in the place of its sound."""
        clips = [
            (item, index, each, len(each.array) / INPUT_RATE)
            for item in items
            for index, each in enumerate(item.content)
            if each.type == "input_audio" and each.array is not None
        ]
        if len(texts) != len(clips):  # a silent clip gives no text and a long one several, so the last gets all
            texts = [""] * (len(clips) - 1) + [" ".join(texts)]
        for (item, index, content, seconds), text in zip(clips, texts, strict=True):
            content.text = text
            content.array = None
            if self._config.transcription is not None:
                await self._socket.send(
                    "conversation.item.input_audio_transcription.completed",
                    item_id=item.id,
                    content_index=index,
                    transcript=text,
                    usage={"type": "duration", "seconds": seconds},
                )

    async def _send(self, kind: str, **fields: Any) -> None:
        where = {"response_id": self.id, "item_id": self.item.id, "output_index": 0, "content_index": 0}
        await self._socket.send(kind, **where, **fields)

    async def _send_item(self, step: str) -> None:
        item = self.item.describe()
        previous = self._items.before(self.item)
        await self._socket.send(f"response.output_item.{step}", response_id=self.id, output_index=0, item=item)
        await self._socket.send(f"conversation.item.{step}", previous_item_id=previous, item=item)

    def _part(self) -> Json:
        return self._content.describe() | {"type": self._config.modalities[0]}

    def _describe(self, status: str, **fields: Any) -> Json:
        about = {"id": self.id, "object": "realtime.response", "status": status, "metadata": self._metadata}
        return about | {"output_modalities": self._config.modalities, "max_output_tokens": self._limit, **fields}


def _usage(finished: Finished) -> Json:
    return {
        "input_tokens": finished.prompt_tokens,
        "output_tokens": finished.reply_tokens,
        "total_tokens": finished.prompt_tokens + finished.reply_tokens,
        "input_token_details": {"cached_tokens": finished.cached_tokens},
    }
