"""One response, from response.created to response.done."""

from __future__ import annotations

from contextlib import closing
from typing import Any

from omni_pipeline import ContextError, Engine, Finished, Heard, Message, OmniError, Options, Speech, Text
from omni_pipeline.events import INPUT_RATE
from omni_pipeline.server.choices import reply_tokens
from omni_pipeline.server.demo.link import Json
from omni_pipeline.server.errors import status_of
from omni_pipeline.server.host import Session
from omni_pipeline.server.live import Live
from omni_pipeline.server.openai.common import error_object, new_id
from omni_pipeline.server.openai.content import PCM_RATE, write_sound
from omni_pipeline.server.openai.realtime.config import Config
from omni_pipeline.server.openai.realtime.items import Content, Item, Items
from omni_pipeline.server.openai.realtime.line import Line


class Response:
    def __init__(
        self, line: Line, session: Session, engine: Engine, items: Items, config: Config, metadata: Json | None
    ) -> None:
        self.id = new_id("resp")
        self._content = Content("output_audio" if config.spoken else "output_text", "")
        self.item = Item("assistant", [], status="in_progress")
        self._line, self._session, self._items, self._config, self._metadata = line, session, items, config, metadata
        self._limit = reply_tokens(engine) if config.max_output_tokens == "inf" else config.max_output_tokens
        self._asked = [each for each in items if each.message().content]
        if not self._asked:
            raise OmniError("there is nothing to answer; commit audio or create an item first")
        self._words = "response.output_audio_transcript" if config.spoken else "response.output_text"
        self._live: Live | None = None
        self._cancelled = ""

    def cancel(self, reason: str) -> None:
        """No delta is sent from here on."""
        self._cancelled = self._cancelled or reason
        if self._live:
            self._live.interrupt()

    async def open(self) -> None:
        self._items.add(self.item)
        await self._line.send("response.created", response=self._describe("in_progress", output=[]))
        await self._send_item("added")
        self.item.content.append(self._content)
        await self._send("response.content_part.added", part=self._part())

    async def run(self) -> Json:
        """Send all but response.done, and return what that holds."""
        finished, details = None, Json()
        try:
            finished = await self._answer()
        except OmniError as error:
            if status_of(error) >= 500:
                raise
            await self._line.refuse(error)
            details = {"type": "failed", "error": error_object(error)}
        if self._cancelled:
            details = {"type": "cancelled", "reason": self._cancelled}
        elif finished and finished.reason == "length":
            details = {"type": "incomplete", "reason": "max_output_tokens"}
        self.item.status = "incomplete" if details else "completed"
        if self._config.spoken:
            await self._send("response.output_audio.done")
        await self._send(f"{self._words}.done", **{"transcript" if self._config.spoken else "text": self._content.text})
        await self._send("response.content_part.done", part=self._part())
        await self._send_item("done")
        output, usage = [self.item.describe()], finished and _usage(finished)
        return self._describe(
            details.get("type", "completed"), status_details=details or None, output=output, usage=usage
        )

    async def _answer(self) -> Finished | None:
        """Old items leave a third at a time, so that the next few responses find their prompt cached."""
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
                    await self._line.send("conversation.item.deleted", item_id=item.id)
            return finished

    async def _chat(self, items: list[Item]) -> Finished | None:
        system = [Message("system", self._config.instructions)] if self._config.instructions else []
        options, heard = Options(settings={"speech": self._config.spoken}), []
        with closing(await self._session.begin(options, chat=True)) as live:
            if self._cancelled:
                return None
            await live.ask([*system, *(each.message() for each in items)], max_tokens=self._limit)
            self._live = live
            if self._cancelled:
                live.interrupt()
            async for update in live.updates():
                event = update.event
                self._session.renew()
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
            await self._send(f"{self._words}.delta", delta=event.text)
        elif isinstance(event, Speech):
            self.item.samples += len(event.samples)
            for at in range(0, len(event.samples), PCM_RATE):  # clients limit a message's size
                await self._send("response.output_audio.delta", delta=write_sound(event.samples[at : at + PCM_RATE]))

    async def _transcribed(self, items: list[Item], texts: list[str]) -> None:
        """A silent clip gives no text and a long one several. Where they cannot be paired, the last clip gets all."""
        clips = [
            (item, index, each, len(each.array) / INPUT_RATE)
            for item in items
            for index, each in enumerate(item.content)
            if each.type == "input_audio" and each.array is not None
        ]
        if len(texts) != len(clips):
            texts = [*[""] * (len(clips) - 1), " ".join(texts)]
        for (item, index, content, seconds), text in zip(clips, texts, strict=True):
            content.text, content.array = text, None
            if self._config.transcription is not None:
                await self._line.send(
                    "conversation.item.input_audio_transcription.completed",
                    item_id=item.id,
                    content_index=index,
                    transcript=text,
                    usage={"type": "duration", "seconds": seconds},
                )

    async def _send(self, kind: str, **fields: Any) -> None:
        await self._line.send(
            kind, response_id=self.id, item_id=self.item.id, output_index=0, content_index=0, **fields
        )

    async def _send_item(self, step: str) -> None:
        item, previous = self.item.describe(), self._items.before(self.item)
        await self._line.send(f"response.output_item.{step}", response_id=self.id, output_index=0, item=item)
        await self._line.send(f"conversation.item.{step}", previous_item_id=previous, item=item)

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
