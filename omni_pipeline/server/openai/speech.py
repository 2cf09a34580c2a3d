"""/v1/audio/speech: a text read aloud, and sent as it is made."""

from __future__ import annotations

from functools import partial
from typing import Literal

from pydantic import Field
from starlette.responses import Response

from omni_pipeline import Finished, Options, Speech
from omni_pipeline.server.errors import RequestError
from omni_pipeline.server.host import Host
from omni_pipeline.server.lease import Lease
from omni_pipeline.server.openai.common import Voice, find_voice, require
from omni_pipeline.server.openai.errors import blaming
from omni_pipeline.server.openai.reply import HttpReply
from omni_pipeline.server.openai.sound import FILES, SpeechEncoder, as_base64
from omni_pipeline.server.wire import Wire, parse


class SpeechRequest(Wire):
    input: str = Field(min_length=1, max_length=4096)
    voice: Voice | None = None
    response_format: Literal["mp3", "opus", "aac", "flac", "wav", "pcm"] = "mp3"
    speed: float = Field(default=1.0, ge=0.25, le=4.0)
    stream_format: Literal["audio", "sse"] = "audio"


class SpeechReply(HttpReply):
    _PROMPT = "input"

    def __init__(self, host: Host, body: bytes) -> None:
        super().__init__(host)
        self._body = body

    async def _work(self, lease: Lease) -> Response | bytes:
        request = parse(SpeechRequest, self._body)
        require(lease.engine, "speech", "model")
        await lease.take_seat(queued_bytes=len(self._body))
        options = Options(settings={"speech": True}, voice=find_voice(lease.engine, request.voice))
        live = await lease.begin(options, chat=True)
        lease.news()
        with blaming("input"):
            await live.say(request.input)
        encoder = SpeechEncoder(request.response_format, request.speed)
        async for update in live.updates():
            event = update.event
            if isinstance(event, Speech):
                await self._deliver(request, await lease.in_thread(partial(encoder.add, event.samples)))
            elif isinstance(event, Finished):
                await self._deliver(request, encoder.add(final=True))
                return await self._finish(request, event)
        raise RequestError(503, "the speech was cut off")

    async def _deliver(self, request: SpeechRequest, data: bytes) -> None:
        kind = request.response_format
        if request.stream_format == "audio":
            await self._stream(data, "audio/pcm" if kind == "pcm" else FILES[kind][2])
        elif data:
            await self._stream_event({"type": "speech.audio.delta", "audio": as_base64(data)})

    async def _finish(self, request: SpeechRequest, finished: Finished) -> bytes:
        if request.stream_format == "sse":
            read, written = finished.prompt_tokens, finished.reply_tokens
            usage = {"input_tokens": read, "output_tokens": written, "total_tokens": read + written}
            await self._stream_event({"type": "speech.audio.done", "usage": usage})
        return b""
