"""The routes, and the state that lasts from one call to the next."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from pathlib import Path

from fastapi import APIRouter, Request
from starlette.responses import JSONResponse, Response, StreamingResponse

from omni_pipeline import Conversation, OmniError
from omni_pipeline.events import INPUT_RATE
from omni_pipeline.server.access import Access
from omni_pipeline.server.errors import RequestError, error_body, message_of, status_of
from omni_pipeline.server.host import Host
from omni_pipeline.server.lease import Lease
from omni_pipeline.server.stream.output_dir import OutputDir
from omni_pipeline.server.stream.requests import Decode, OmniInit, Prefill, Reset, SessionConfig, Setup, Unit
from omni_pipeline.server.stream.talk import Talk
from omni_pipeline.server.wire import Json, Reason, parse, server_sent

IDLE_S = 30  # the protocol has no goodbye, so a client that is silent for this long gives way to another
# Comni alone starts its sessions with update_session_config. Its page plays each WAV as it comes, and the next comes a
# frame later, give or take a look for files and the stages' jitter. So a turn's first must outlast a frame by this.
_CUSHION_S = 0.3


def stream_router(host: Host, access: Access) -> APIRouter:
    router = APIRouter(prefix="/v1/stream")
    client = _Client(host, access)
    for name in ("omni_init", "update_session_config", "prefill", "decode", "reset"):
        router.add_api_route(f"/{name}", getattr(client, name), methods=["POST"], response_model=None)
    router.add_api_route("/break", client.interrupt, methods=["POST"], response_model=None)
    return router


class _Client:
    """The routes' handlers and their state. Requests do not say who sends them, so all count as one client's."""

    _lease: Lease
    _output: OutputDir
    _initial: Setup  # omni_init's, on which each later session builds
    _setup: Setup

    def __init__(self, host: Host, access: Access) -> None:
        self._host = host
        self._access = access
        self._turn = asyncio.Lock()  # calls change the state one at a time; only break does not queue
        self._talk: Talk | None = None
        self._unit: Unit | None = None
        self._awaits_prompt = False

    async def omni_init(self, request: Request) -> Json:
        body = parse(OmniInit, await request.body())
        if not (body.msg_type or body.media_type):
            raise OmniError("media_type is required: 1 for sound, 2 for sound and pictures")
        async with self._turn:
            if self._talk and self._talk.decoding and not self._talk.interrupted:
                raise RequestError(409, "/v1/stream holds one conversation at a time, and another client is decoding")
            output = OutputDir(Path(body.output_dir), self._access)
            setup = await asyncio.to_thread(Setup().changed, body, self._access)
            await asyncio.to_thread(output.check)
            await self._restart(setup, output)
            self._initial = setup
            self._awaits_prompt = True
            return self._state()

    async def update_session_config(self, request: Request) -> Json:
        body = parse(SessionConfig, await request.body())
        async with self._turn:
            self._require_init()
            if body.starts_session:
                setup = await asyncio.to_thread(self._initial.changed, body, self._access)
                await self._restart(setup, self._output, cushioned=setup.duplex)
            else:
                self._running().live.conversation.change(body.settings())
                self._setup = replace(self._setup, settings=self._setup.settings | body.settings())
            return self._state()

    async def reset(self, request: Request) -> Json:
        body = SessionConfig(duplex_mode=parse(Reset, await request.body()).duplex_mode)
        async with self._turn:
            self._require_init()
            await self._restart(self._setup.changed(body, self._access), self._output)
            return self._state() | {"message": "the conversation was reset"}

    async def prefill(self, request: Request) -> Json:
        body = parse(Prefill, await request.body())
        async with self._turn:
            talk = self._running()
            notices = []
            if not self._is_prompt(body):
                if self._setup.duplex and not self._unit and body.cnt <= talk.last_number:
                    raise OmniError(f"cnt should be above {talk.last_number}, the last frame's, not {body.cnt}")
                sees = self._setup.pictures and "pictures" in self._host.engine.abilities
                if body.img_path_prefix and not sees:
                    notices.append("this conversation has no vision, so its pictures are not used")
                unit = self._unit or Unit(body.cnt, duplex=self._setup.duplex)
                unit = await self._lease.in_thread(partial(unit.joined, body, self._access, sees=sees))
                await self._lease.in_thread(partial(self._check, talk, unit, unit.settings))
                self._unit = unit
            elif body.audio_path_prefix and not self._setup.voice_name:
                voice = SessionConfig(voice_audio=body.audio_path_prefix)
                await self._restart(await asyncio.to_thread(self._setup.changed, voice, self._access), self._output)
            self._awaits_prompt = False
            return self._success(notices) | {"audio_path_prefix": body.audio_path_prefix, "cnt": body.cnt}

    async def decode(self, request: Request) -> Response:
        body = parse(Decode, await request.body())
        async with self._turn:
            talk = self._running()
            if talk.decoding:
                raise RequestError(409, "a decode is running: /v1/stream holds one conversation at a time")
            if not self._unit:
                raise OmniError("there is nothing to decode: send a prefill first")
            if not self._setup.duplex and 0 <= body.round_idx <= talk.last_number:
                raise OmniError(f"round_idx should be above {talk.last_number}, the last round's, not {body.round_idx}")
            unit = self._unit
            settings = body.settings() | unit.settings
            if "sampling.max_unit_tokens" in settings:  # which takes room that the prefill did not know of
                self._check(talk, unit, settings)
            talk.live.conversation.change(settings)
            self._unit = None
            if self._setup.duplex:
                events = await talk.step(unit, self._host.description["frame_samples"])
            else:
                index = max(body.round_idx, talk.last_number + 1)
                events = await talk.answer(unit, index, self._lease.reply_tokens)
        first = await anext(events)  # until now a failure can still have a status
        if body.stream:
            return StreamingResponse(_lines(first, events), media_type="text/event-stream")
        said = [first, *[event async for event in events]]
        text = "".join(event.get("content", "") for event in said)
        return JSONResponse({"success": True, "content": text, "is_listen": said[-2]["is_listen"]})

    async def interrupt(self, request: Request) -> Json:
        body = parse(Reason, await request.body())
        if not self._talk or self._lease.closed.is_set():
            return {"success": True, "message": "there is no conversation to interrupt"}
        talk, lease = self._talk, self._lease
        if body.reason == "duplex_stop":
            await talk.let_speech_finish()
        if talk is self._talk:  # or else another conversation has begun meanwhile
            lease.renew(0 if body.reason == "duplex_stop" else None)
            await talk.interrupt()
        return {"success": True, "message": "the turn was ended"}

    async def _restart(self, setup: Setup, output: OutputDir, *, cushioned: bool = False) -> None:
        if not hasattr(self, "_lease") or self._lease.closed.is_set():
            self._lease = await self._host.lease(IDLE_S)
        self._lease.renew()
        if self._talk:
            await self._talk.close()
        try:
            live = await self._lease.begin(setup.options(), chat=not setup.duplex)
        except OmniError:
            self._lease.close("start_failed")
            raise
        frame_s = self._host.description["frame_samples"] / INPUT_RATE
        self._talk = Talk(live, output, frame_s + _CUSHION_S if cushioned else 0)
        self._setup = setup
        self._output = output
        self._unit = None
        self._awaits_prompt = False

    def _check(self, talk: Talk, unit: Unit, settings: dict[str, object]) -> None:
        """Refuse an input that would end the conversation once it was decoded."""
        conversation = talk.live.conversation
        if isinstance(conversation, Conversation):
            conversation.check(unit.frame(self._host.description["frame_samples"]), settings)
        else:
            conversation.check([unit.message()], settings, max_tokens=self._lease.reply_tokens)

    def _is_prompt(self, body: Prefill) -> bool:
        """Whether this prefill is the system prompt, as the judge's first is. Comni's first is the user's input."""
        bare = self._awaits_prompt and not (body.cnt or body.img_path_prefix or body.text)
        return bare and (body.audio_path_prefix in ("", self._setup.voice_name) or not self._setup.voice_name)

    def _require_init(self) -> Talk:
        if not self._talk:
            raise OmniError("there is no conversation: call /v1/stream/omni_init first")
        return self._talk

    def _running(self) -> Talk:
        talk = self._require_init()
        if self._lease.closed.is_set():
            raise RequestError(409, f"the conversation was closed ({self._lease.reason}); call omni_init")
        if talk.error:
            raise RequestError(status_of(talk.error), f"the conversation has ended: {message_of(talk.error)}")
        self._lease.renew()
        return talk

    def _success(self, notices: list[str]) -> Json:
        reply: Json = {"success": True, "kv_cache_length": self._require_init().live.positions}
        if news := self._lease.news([*self._setup.notices, *notices]):
            reply["notices"] = news
        return reply

    def _state(self) -> Json:
        settings = self._host.engine.settings.changed(self._setup.settings)
        return self._success([]) | {
            "listen_prob_scale": settings.sampling.listen_prob_scale,
            "force_listen_count": settings.force_listen_count,
            "seed": settings.seed,
            "media_type": 2 if self._setup.pictures else 1,
            "use_tts": settings.speech and "speech" in self._host.engine.abilities,
            "voice_audio_used": self._setup.voice is not None,
        }


async def _lines(first: Json, events: AsyncGenerator[Json, None]) -> AsyncIterator[bytes]:
    async with aclosing(events):
        yield server_sent(first)
        try:
            async for event in events:
                yield server_sent(event)
        except OmniError as error:
            yield server_sent({"error": error_body(error)})
    yield server_sent("[DONE]")
