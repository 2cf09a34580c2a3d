"""The words of the user's items, sent as soon as each is committed."""

from __future__ import annotations

import asyncio

import numpy as np

from omni_pipeline import Engine, OmniError
from omni_pipeline.events import INPUT_RATE
from omni_pipeline.server.errors import log_refusal
from omni_pipeline.server.openai.errors import error_object
from omni_pipeline.server.openai.realtime.config import Transcription
from omni_pipeline.server.openai.realtime.items import Item, Items
from omni_pipeline.server.openai.realtime.socket import RealtimeSocket
from omni_pipeline.server.openai.scribe import Scribe, joined

_EVENT = "conversation.item.input_audio_transcription"


def writes_down(engine: Engine) -> bool:
    """Whether the engine answers a transcript of the sound, and tells of it as `Heard`."""
    return engine.settings.model is None


class Transcripts:
    def __init__(self, socket: RealtimeSocket, scribe: Scribe, engine: Engine, items: Items) -> None:
        self._socket = socket
        self._scribe = scribe
        self._engine = engine
        self._items = items
        self._waiting = asyncio.Queue[tuple[Item, int, Transcription]]()

    def request(self, item: Item, wish: Transcription | None) -> None:
        for index, content in enumerate(item.content):
            if wish and content.type == "input_audio" and content.array is not None and content.text is None:
                content.transcribed = asyncio.Event()
                self._waiting.put_nowait((item, index, wish))

    async def run(self) -> None:
        while True:
            item, index, wish = await self._waiting.get()
            try:
                if item in self._items:
                    await self._transcribe(item, index, wish)
            except OmniError as error:
                log_refusal("/v1/realtime", error)
                await self._socket.send(
                    f"{_EVENT}.failed", item_id=item.id, content_index=index, error=error_object(error)
                )
            if transcribed := item.content[index].transcribed:
                transcribed.set()

    async def tell(self, item: Item, index: int, seconds: float) -> None:
        where = {"item_id": item.id, "content_index": index}
        text = item.content[index].text
        if text:
            await self._socket.send(f"{_EVENT}.delta", **where, delta=text)
        usage = {"type": "duration", "seconds": seconds}
        await self._socket.send(f"{_EVENT}.completed", **where, transcript=text, usage=usage)

    async def _transcribe(self, item: Item, index: int, wish: Transcription) -> None:
        content = item.content[index]
        assert content.array is not None
        sound = np.asarray(content.array, np.float32)
        segments = [segment async for segment in self._scribe.segments(sound, wish.language)]
        content.text = joined(segments)
        # Of another language the engine must hear the sound, so that it can say that it knows only English.
        if writes_down(self._engine) and all(segment.language == "en" for segment in segments):
            content.array = None
        await self.tell(item, index, len(sound) / INPUT_RATE)
