"""One conversation over /v1/stream: a decode's events go to its reply, and all else to the output folder."""

from __future__ import annotations

import asyncio
import logging
from collections import deque
from collections.abc import AsyncGenerator, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from omni_pipeline import Decision, Finished, Interrupted, OmniError, Speech, Text
from omni_pipeline.server.errors import RequestError, message_of
from omni_pipeline.server.live import Live, Update
from omni_pipeline.server.stream.output_dir import OutputDir
from omni_pipeline.server.stream.requests import Reading, Unit
from omni_pipeline.server.wire import Json

_REMEMBERED = 8192  # decodes to which speech can still be credited; the queues hold fewer
# llama-omni-server has no `break`, so it speaks on until the judge's last look at the files, this long after that call.
_LAST_SPEECH_S = 1
_log = logging.getLogger(__name__)


class Talk:
    def __init__(self, live: Live, output: OutputDir, first_wav_s: float = 0) -> None:
        """A duplex turn's first WAV is brought to `first_wav_s` by silence before it, which its record leaves out."""
        self.live = live
        self.error: Exception | None = None
        self.interrupted = False  # since the latest decode began
        self.last_number = -1  # the latest decode's cnt, or its round
        self._output = output
        self._first_wav_s = first_wav_s
        self._spoken_turn = -1  # of the latest WAV
        self._numbers: deque[tuple[int, int]] = deque(maxlen=_REMEMBERED)  # each decode's first frame and number
        self._rounds: dict[int, OutputDir] = {}  # by frame, while their speech is being made
        self._reply: asyncio.Queue[Json | Exception | None] | None = None
        self._states: set[str] = set()  # of the running decode's frames
        self._sounds = self._pictures = Reading()  # of the running decode
        self._unvoiced: Decision | None = None  # the latest decision to speak, until its speech is written
        self._voiced = asyncio.Event()
        self._writing = asyncio.Lock()
        self._reader = asyncio.create_task(self._read())

    @property
    def decoding(self) -> bool:
        return self._reply is not None

    async def step(self, unit: Unit, frame_samples: int) -> AsyncGenerator[Json, None]:
        """A duplex decode's events."""
        reply = self._begin(unit, self.live.frames + 1, unit.cnt)
        try:
            await self.live.push(unit.frame(frame_samples))
        except OmniError as error:
            self._fail(error)
        return self._events(reply)

    async def answer(self, unit: Unit, index: int, max_tokens: int) -> AsyncGenerator[Json, None]:
        """A turn-based decode's events."""
        frame = self.live.asks + 1
        reply = self._begin(unit, frame, index)
        try:
            self._rounds[frame] = await asyncio.to_thread(self._output.round, index)
            await self.live.ask([unit.message()], max_tokens=max_tokens)
        except OmniError:
            self._reply = None
            if frame in self._rounds:
                await self._give_up(self._rounds.pop(frame))
            raise
        return self._events(reply)

    async def let_speech_finish(self) -> None:
        """Wait a moment for the speech of the frames that have been decoded."""
        if self._unvoiced and not self.decoding:
            with suppress(TimeoutError):
                async with asyncio.timeout(_LAST_SPEECH_S):
                    await self._voiced.wait()

    async def interrupt(self) -> None:
        """End the turn and write the flag, which no WAV follows."""
        self.interrupted = True
        self.live.interrupt()
        async with self._writing:
            await asyncio.to_thread(self._output.flag)

    async def close(self) -> None:
        """End the conversation. Nothing is written once this returns."""
        self.live.close()
        await self._reader

    def _begin(self, unit: Unit, frame: int, number: int) -> asyncio.Queue[Json | Exception | None]:
        self._numbers.append((frame, number))
        self.last_number = number
        self._states = set()
        self._sounds = unit.sounds
        self._pictures = unit.pictures
        self.interrupted = False
        self._reply = asyncio.Queue()
        return self._reply

    async def _events(self, reply: asyncio.Queue[Json | Exception | None]) -> AsyncGenerator[Json, None]:
        try:
            while (event := await reply.get()) is not None:
                if isinstance(event, Exception):
                    raise event
                yield event
        finally:
            if self._reply is reply and self._rounds:  # the client has gone in mid-reply
                self.interrupted = True
                self.live.interrupt()

    async def _read(self) -> None:
        try:
            async for update in self.live.updates():
                events = self._say(update)
                async with self._writing:
                    await asyncio.to_thread(self._write, update, events)
                self._follow_speech(update)
                self._send(events, last=update.answered_ms is not None)
            self._fail(RequestError(409, "the conversation was closed; call omni_init"))
        except Exception as error:
            _log.error("the conversation failed: %s", message_of(error))
            self._fail(error)
            await self._give_up(*self._rounds.values())

    def _follow_speech(self, update: Update) -> None:
        event, awaited = update.event, self._unvoiced
        if isinstance(event, Decision) and event.state == "speak":
            self._unvoiced = event
            self._voiced.clear()
        elif isinstance(event, Interrupted) or (isinstance(event, Speech) and awaited and _completes(event, awaited)):
            self._unvoiced = None
            self._voiced.set()

    async def _give_up(self, *rounds: OutputDir) -> None:
        """Write the flags of rounds that failed, or Comni waits two minutes for them."""
        for folder in rounds:
            with suppress(OmniError):
                await asyncio.to_thread(folder.flag)

    def _fail(self, error: Exception) -> None:
        self.error = self.error or error
        self.live.close()
        self._send([self.error], last=True)

    def _send(self, events: Sequence[Json | Exception], *, last: bool) -> None:
        if self._reply is None:
            return
        for event in events:
            self._reply.put_nowait(event)
        if last:
            self._reply.put_nowait(None)
            self._reply = None

    def _say(self, update: Update) -> list[Json]:
        event = update.event
        events: list[Json] = []
        if isinstance(event, Decision | Text) and event.text:
            events.append({"content": event.text, "stop": False, "is_listen": False, "end_of_turn": False})
        if isinstance(event, Decision):
            self._states.add(event.state)
        if update.answered_ms is None:
            return events
        listen = self._states == {"listen"}
        end: Json = {"content": "", "stop": not listen, "is_listen": listen, "end_of_turn": True}
        mode = "LISTEN" if listen else "SPEAK"
        if self._states - {"listen"} == {"idle"}:
            end["turn_idle"] = True
            mode = "IDLE"
        return [*events, end | {"kv_cache_length": self.live.positions}, self._metrics(update) | {"mode": mode}]

    def _metrics(self, update: Update) -> Json:
        sounds, pictures = self._sounds, self._pictures
        costs = {
            "vpm_ms": pictures.ms + update.ms.get("vpm", 0.0),
            "apm_ms": sounds.ms + update.ms.get("apm", 0.0) + update.ms.get("vad", 0.0),
            "llm_prefill_ms": update.ms.get("prefill", 0.0),
            "cost_llm_ms": update.ms.get("llm", 0.0),
            "vision_read_ms": pictures.ms,
            "audio_read_ms": sounds.ms,
        }
        return {
            "event": "metrics",
            "cnt": self.last_number,
            **{name: round(ms, 3) for name, ms in costs.items()},
            "audio_expected": sounds.named > 0,
            "audio_ok": sounds.used == sounds.named,
            "vision_expected": pictures.named > 0,
            "vision_ok": pictures.used == pictures.named,
            "media_error": sounds.used + pictures.used < sounds.named + pictures.named,
        }

    def _write(self, update: Update, events: list[Json]) -> None:
        event = update.event
        folder = self._rounds.get(event.frame, self._output)
        for record in update.records:
            record = record | {"src_cnt": self._number(record["src_cnt"])}
            if record["event"] != "t2w":
                folder.timing(record)
            elif isinstance(event, Speech) and len(event.samples):
                folder.speech(self._cushioned(event), record)
        for said in events:
            if said.get("content"):
                folder.text(said["content"])
            elif "event" in said and isinstance(event, Decision):
                folder.timing(said | {"event": "chunk"})
        if isinstance(event, Finished):
            self._rounds.pop(event.frame).flag()
        elif isinstance(event, Speech) and event.final and folder is self._output:
            folder.flag()

    def _cushioned(self, speech: Speech) -> Speech:
        is_first = speech.turn != self._spoken_turn
        self._spoken_turn = speech.turn
        missing = round(self._first_wav_s * speech.rate) - len(speech.samples)
        if not is_first or speech.final or missing <= 0:
            return speech
        return replace(speech, samples=np.pad(speech.samples, (missing, 0)))

    def _number(self, frame: int) -> int:
        return next((number for first, number in reversed(self._numbers.copy()) if first <= frame), 0)


def _completes(speech: Speech, decision: Decision) -> bool:
    """A turn's last frame may give two pieces of speech."""
    return speech.final or (speech.frame >= decision.frame and not decision.ends_turn)
