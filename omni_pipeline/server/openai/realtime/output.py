"""The events of one response, from response.created to what response.done holds."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from omni_pipeline import Finished, ToolCall
from omni_pipeline.events import Floats
from omni_pipeline.server.openai.realtime.config import RealtimeConfig
from omni_pipeline.server.openai.realtime.items import Content, Item, Items
from omni_pipeline.server.openai.realtime.socket import RealtimeSocket
from omni_pipeline.server.openai.sound import SpeechEncoder, as_base64
from omni_pipeline.server.wire import Json, new_id

_LONGEST_DELTA = 48_000  # bytes; clients limit a message's size


class ResponseOutput:
    """Its items join `conversation`, unless that is None."""

    def __init__(
        self, socket: RealtimeSocket, conversation: Items | None, config: RealtimeConfig, metadata: Json | None = None
    ) -> None:
        self.id = new_id("resp")
        self.message: Item | None = None
        self._socket = socket
        self._conversation = conversation
        self._config = config
        self._metadata = metadata
        self._items: list[Item] = []
        self._previous: Item | None = None  # what its next item follows, whatever the user has added since
        self._encoder = SpeechEncoder(config.output_format.kind, config.speed)

    async def open(self) -> None:
        self._previous = self._conversation[-1] if self._conversation else None
        await self._socket.send("response.created", response=self._describe("in_progress"))

    async def begin_message(self) -> Item:
        if self.message is None:
            self.message = Item("assistant", [], status="in_progress")
            await self._add(self.message)
            self.message.content.append(Content("output_audio" if self._config.spoken else "output_text", ""))
            await self._send_part("response.content_part.added", part=self._part(self.message))
        return self.message

    async def write(self, text: str) -> None:
        if not text or (text.isspace() and self.message is None):  # a line break may come before a call
            return
        (content,) = (await self.begin_message()).content
        content.text = f"{content.text}{text}"
        kind = "response.output_audio_transcript.delta" if self._config.spoken else "response.output_text.delta"
        await self._send_part(kind, delta=text)

    async def speak(self, samples: Floats) -> None:
        if len(samples):
            await self._send_sound(await self.begin_message(), self._encoder.add(samples))

    async def finish(
        self, details: Json | None, finished: Finished | None = None, calls: Sequence[ToolCall] = ()
    ) -> Json:
        """Send all but response.done, and return what that holds. `details` says why it is not complete."""
        if message := self.message:
            message.status = "incomplete" if details else "completed"
            if self._config.spoken:
                if not details or details["type"] != "cancelled":
                    await self._send_sound(message, self._encoder.add(final=True))
                await self._send_part("response.output_audio.done")
                await self._send_part("response.output_audio_transcript.done", transcript=message.text)
            else:
                await self._send_part("response.output_text.done", text=message.text)
            await self._send_part("response.content_part.done", part=self._part(message))
            await self._announce(message, "done")
        for call in calls:
            await self._call(call)
        status = details["type"] if details else "completed"
        return self._describe(status) | {"status_details": details, "usage": _usage(finished)}

    async def _call(self, call: ToolCall) -> None:
        item = Item("assistant", [], status="in_progress", type="function_call", call_id=new_id("call"), name=call.name)
        await self._add(item)
        where = {"response_id": self.id, "item_id": item.id, "output_index": self._items.index(item)}
        where["call_id"] = item.call_id
        item.content.append(Content("text", call.arguments))
        item.status = "completed"
        await self._socket.send("response.function_call_arguments.delta", **where, delta=call.arguments)
        await self._socket.send("response.function_call_arguments.done", **where, name=call.name, arguments=item.text)
        await self._announce(item, "done")

    async def _add(self, item: Item) -> None:
        self._items.append(item)
        if self._conversation is not None:
            follows = self._previous.id if self._previous and self._previous in self._conversation else None
            self._conversation.add(item, follows)
            self._previous = item
        await self._announce(item, "added")

    async def _announce(self, item: Item, step: str) -> None:
        shown, index = item.describe(), self._items.index(item)
        await self._socket.send(f"response.output_item.{step}", response_id=self.id, output_index=index, item=shown)
        if self._conversation is not None and item in self._conversation:
            previous = self._conversation.before(item)
            await self._socket.send(f"conversation.item.{step}", previous_item_id=previous, item=shown)

    async def _send_sound(self, message: Item, data: bytes) -> None:
        message.samples = self._encoder.samples
        for at in range(0, len(data), _LONGEST_DELTA):
            await self._send_part("response.output_audio.delta", delta=as_base64(data[at : at + _LONGEST_DELTA]))

    async def _send_part(self, kind: str, **fields: Any) -> None:
        assert self.message
        where = {"response_id": self.id, "item_id": self.message.id, "output_index": 0, "content_index": 0}
        await self._socket.send(kind, **where, **fields)

    def _part(self, message: Item) -> Json:
        return message.content[0].describe() | {"type": self._config.modalities[0]}

    def _describe(self, status: str) -> Json:
        return {
            "id": self.id,
            "object": "realtime.response",
            "status": status,
            "conversation_id": None if self._conversation is None else self._conversation.id,
            "metadata": self._metadata,
            "output": [item.describe() for item in self._items],
            "output_modalities": self._config.modalities,
            "max_output_tokens": self._config.max_output_tokens or "inf",
        }


def cancelled(reason: str) -> Json:
    return {"type": "cancelled", "reason": reason}


def _usage(finished: Finished | None) -> Json | None:
    if finished is None:
        return None
    return {
        "input_tokens": finished.prompt_tokens,
        "output_tokens": finished.reply_tokens,
        "total_tokens": finished.prompt_tokens + finished.reply_tokens,
        "input_token_details": {"cached_tokens": finished.cached_tokens},
        "output_token_details": {},
    }
