"""/v1/audio/transcriptions. It takes no seat, since the engine has no part in it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Literal

from pydantic import ConfigDict
from starlette.datastructures import FormData, UploadFile
from starlette.responses import JSONResponse, PlainTextResponse, Response

from omni_pipeline.events import INPUT_RATE, Floats
from omni_pipeline.server import media
from omni_pipeline.server.host import Host
from omni_pipeline.server.lease import Lease
from omni_pipeline.server.openai.errors import ApiError, blaming, missing
from omni_pipeline.server.openai.reply import HttpReply
from omni_pipeline.server.openai.scribe import Scribe, Segment, joined
from omni_pipeline.server.wire import Json, Wire, parse


class TranscriptionRequest(Wire):
    model_config = ConfigDict(strict=False)  # a form's values are all text

    language: str | None = None
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt"] = "json"
    stream: bool = False


class TranscriptionReply(HttpReply):
    def __init__(self, host: Host, scribe: Scribe, form: FormData) -> None:
        super().__init__(host)
        self._scribe = scribe
        self._form = form

    async def _work(self, lease: Lease) -> Response | bytes:
        try:
            if "word" in self._form.getlist("timestamp_granularities[]"):
                raise ApiError("there are no times for words", "unsupported_value", "timestamp_granularities")
            request = parse(TranscriptionRequest, {name: value for name, value in self._form.items() if value})
            file = self._form.get("file")
            if not isinstance(file, UploadFile):
                raise missing("file")
            async with self._scribe.files:
                with blaming("file"):
                    sound = await lease.in_thread(partial(_read, file))
                return await self._transcribe(request, sound)
        finally:
            await self._form.close()

    async def _transcribe(self, request: TranscriptionRequest, sound: Floats) -> Response | bytes:
        segments: list[Segment] = []
        async for segment in self._scribe.segments(sound, request.language):
            before = joined(segments)
            segments.append(segment)
            if request.stream:
                await self._stream_event({"type": "transcript.text.delta", "delta": joined(segments)[len(before) :]})
        text = joined(segments)
        if request.stream:
            await self._stream_event({"type": "transcript.text.done", "text": text})
            return b""
        if request.response_format == "text":
            return PlainTextResponse(f"{text}\n")
        if request.response_format in ("srt", "vtt"):
            return PlainTextResponse(_subtitles(segments, request.response_format))
        seconds = len(sound) / INPUT_RATE
        body: Json = {"text": text, "usage": {"type": "duration", "seconds": seconds}}
        if request.response_format == "verbose_json":
            body |= {
                "task": "transcribe",
                "language": segments[0].language if segments else request.language or "",
                "duration": seconds,
                "segments": [
                    {"id": number, "start": each.start_s, "end": each.end_s, "text": each.text}
                    for number, each in enumerate(segments)
                ],
            }
        return JSONResponse(body)


def _read(file: UploadFile) -> Floats:
    with media.as_file(file.file.read(), "file") as path:
        return media.read_sound(path, media.LONGEST_MESSAGE_S)


def _subtitles(segments: Sequence[Segment], kind: str) -> str:
    def clock(seconds: float) -> str:
        minutes, ms = divmod(round(seconds * 1000), 60_000)
        return f"{minutes // 60:02}:{minutes % 60:02}:{ms // 1000:02}{',' if kind == 'srt' else '.'}{ms % 1000:03}"

    cues = [
        f"{n}\n{clock(each.start_s)} --> {clock(each.end_s)}\n{each.text}\n\n" for n, each in enumerate(segments, 1)
    ]
    return "".join(cues if kind == "srt" else ["WEBVTT\n\n", *cues])
