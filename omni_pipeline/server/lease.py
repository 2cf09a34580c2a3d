"""One client's session with the engine: its seat, its threads and its conversations."""

from __future__ import annotations

import asyncio
import logging
import math
import secrets
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from omni_pipeline import BusyError, Options
from omni_pipeline.errors import StageError
from omni_pipeline.runtime.watchdog import COMPUTING_S, no_progress
from omni_pipeline.server.errors import RequestError
from omni_pipeline.server.intake import Intake
from omni_pipeline.server.live import Live
from omni_pipeline.text import one_line

if TYPE_CHECKING:
    from omni_pipeline.server.host import Host

Result = TypeVar("Result")

_REPLY_TOKENS = 1024  # the bound on a chat reply whose client names none
_THREADS = 4  # one waits for events, one for room for input, and the others decode
_log = logging.getLogger(__name__)


class Lease:
    """From `Host.lease` to `close`. While it has a seat, it may have several conversations in turn."""

    def __init__(self, host: Host, idle_s: float) -> None:
        self.id = secrets.token_hex(16)  # the protocols' session id
        self.reason = ""  # why it was closed
        self.closed = asyncio.Event()
        self.live: Live | None = None
        self.engine = host.engine
        self.reply_tokens = min(_REPLY_TOKENS, self.engine.settings.context // 4 or _REPLY_TOKENS)
        self._host = host
        self._idle_s = idle_s
        self._told: list[str] = []
        self._threads = ThreadPoolExecutor(_THREADS, "omni-client")
        self._starting: asyncio.Future[None] | None = None
        self.renew()

    def renew(self, idle_s: float | None = None) -> None:
        """Keep the seat for a while. Unless this is called again in time, a client that finds none may take it."""
        self._expires = time.monotonic() + (self._idle_s if idle_s is None else idle_s)
        self._gives_way = idle_s == 0  # even while its stages are still at work

    @property
    def expired(self) -> bool:
        busy = self.live and any(self.live.queue_fill().values())
        return self._gives_way or (time.monotonic() >= self._expires and not busy)

    @property
    def seated(self) -> bool:
        return self in self._host.seats.holders

    async def take_seat(self, queued_bytes: int | None = None) -> None:
        """A seat at once, or a `BusyError`. A turn-based request gives its size, and may then wait in the queue."""
        seats = self._host.seats
        await self._host.ready()
        self.renew(math.inf)
        try:
            if queued_bytes is None:
                await seats.take(self)
            else:
                with self._host.metrics.queued.time():
                    await seats.queue(self, queued_bytes)
        except BusyError:
            self._require_open()
            self._host.metrics.refused.inc()
            raise
        self.renew()

    def leave_seat(self) -> None:
        """End the conversation. One that is still starting cannot be stopped, so the seat is kept until it has."""
        if self._starting and not self._starting.done():
            self._starting.add_done_callback(lambda _: self.leave_seat())
            return
        if self._starting:
            self._starting.exception()  # nobody may be left to ask, and asyncio would log it
        if self.live:
            self.live.close()
        self._starting = self.live = None
        self._host.seats.release(self)

    def in_thread(self, work: Callable[[], Result]) -> asyncio.Future[Result]:
        """Wait or compute on this client's own threads, so that it can hold up no other."""
        self._require_open()
        return asyncio.wrap_future(self._threads.submit(work))

    def intake(self) -> Intake:
        """For one request's media, whose decoding stops when the session ends."""
        return Intake(self.engine.settings.context, self.closed.is_set)

    async def begin(self, options: Options, *, chat: bool = False) -> Live:
        """End the running conversation and start another."""
        await self._host.ready()
        if not self.seated:
            await self.take_seat()
        self.renew(math.inf)
        try:
            with self._host.metrics.start.time():
                live = await self.start(options, chat=chat)
        except StageError as error:
            self._host.failed(self, error)
            raise
        finally:
            self.renew()
        self._host.metrics.conversations.inc()
        self._told = []
        return live

    async def start(self, options: Options, *, chat: bool) -> Live:
        """As `begin`, on a seat that is held already, and whatever the engine's health."""
        if self.live:
            self.live.close()
        host = self._host
        live = Live(host.description["frame_samples"], host.metrics, partial(host.failed, self), self.in_thread)
        converse = self.engine.chat if chat else self.engine.start

        def start() -> None:
            live.conversation = converse(live.observe, options)
            self.live = live

        starting = self._starting = self.in_thread(start)
        limit_s = self.engine.settings.stall_timeout or COMPUTING_S  # a new voice is made outside the stages
        await asyncio.wait([starting], timeout=limit_s)
        if not starting.done():
            raise no_progress("starting", 0, limit_s)
        starting.result()
        self._require_open()
        return live

    def news(self, notices: Iterable[str] = ()) -> list[str]:
        """The engine's notices and these, less those that this conversation's client has had. They are logged."""
        known = self.live.conversation.notices if self.live else []
        fresh = [text for text in dict.fromkeys([*known, *notices]) if text not in self._told]
        self._told += fresh
        for text in fresh:
            _log.warning("warning: %s", one_line(text))
        return fresh

    def close(self, reason: str = "client_closed") -> None:
        """End the session, and give its seat to whoever is next."""
        if self.closed.is_set():
            return
        self.reason = reason
        self.closed.set()
        self._host.leases.pop(self.id, None)
        self.leave_seat()
        self._threads.shutdown(wait=False)

    def _require_open(self) -> None:
        if self.closed.is_set():
            raise RequestError(409, f"the session was closed ({self.reason})")
