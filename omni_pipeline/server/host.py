"""The process's one engine: loading it, lending it to one client at a time, and noticing its death."""

from __future__ import annotations

import asyncio
import logging
import math
import secrets
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any, Literal

import numpy as np

from omni_pipeline import Engine, Finished, Frame, Message, Options, Speech
from omni_pipeline.errors import OmniError, StageError, StalledError
from omni_pipeline.events import INPUT_RATE
from omni_pipeline.runtime.watchdog import COMPUTING_S, TICK_S, no_progress
from omni_pipeline.server.errors import RequestError, status_of
from omni_pipeline.server.live import Live
from omni_pipeline.server.metrics import Metrics
from omni_pipeline.text import one_line

State = Literal["loading", "ok", "checking", "dead", "stopping"]

_HANDOVER_S = 0.2  # a client that hangs up and calls again may be quicker than its own goodbye
_CLOSE_S = 1.5  # launchers send SIGKILL 5 s after SIGTERM
_REPLY_TOKENS = 1024  # the bound on a chat reply whose client names none
_log = logging.getLogger(__name__)


class Lease:
    """One client's hold on the engine, from `Host.claim` to `close`. It may have several conversations in turn."""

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
        self.renew()

    def renew(self, idle_s: float | None = None) -> None:
        """Keep the engine for a while. Unless this is called again in time, the next client may take it."""
        self._expires = time.monotonic() + (self._idle_s if idle_s is None else idle_s)
        self._gives_way = idle_s == 0  # even while its stages are still at work

    @property
    def expired(self) -> bool:
        busy = self.live and any(self.live.queue_fill().values())
        return self._gives_way or (time.monotonic() >= self._expires and not busy)

    async def begin(self, options: Options, *, chat: bool = False) -> Live:
        """End the running conversation and start another."""
        self.renew(math.inf)
        try:
            self.live = await self._host.begin(self, options, chat=chat)
        finally:
            self.renew()
        self._told = []
        return self.live

    def news(self, notices: Iterable[str] = ()) -> list[str]:
        """The engine's notices and these, less those that this conversation's client has had. They are logged."""
        known = self.live.conversation.notices if self.live else []
        fresh = [text for text in dict.fromkeys([*known, *notices]) if text not in self._told]
        self._told += fresh
        for text in fresh:
            _log.warning("warning: %s", one_line(text))
        return fresh

    def close(self, reason: str = "client_closed") -> None:
        """End the conversation. The engine is free for another client as soon as this returns."""
        if self.closed.is_set():
            return
        self.reason = reason
        self.closed.set()
        if self.live:
            self.live.close()


class Host:
    """The engine and its state of health. Use it from one event loop; `load` is called once, on another thread."""

    engine: Engine
    description: dict[str, Any]

    def __init__(self, load: Callable[[], Engine]) -> None:
        self.state: State = "loading"
        self.failure: Exception | None = None
        self.died = asyncio.Event()
        self.metrics = Metrics()
        self.metrics.ready.set_function(lambda: self.state == "ok")
        self.metrics.active.set_function(lambda: self.lease is not None)
        self._load = load
        self._settled = asyncio.Event()  # neither loading nor checking
        self._starting = threading.Lock()
        self._lease: Lease | None = None
        self._live: Live | None = None
        self._task: asyncio.Task[None] | None = None  # loads the engine, and then watches it
        self._checking: asyncio.Task[None] | None = None

    @property
    def lease(self) -> Lease | None:
        return None if self._lease is None or self._lease.closed.is_set() else self._lease

    def open(self) -> None:
        """Load in the background, so that health answers meanwhile."""
        self._task = asyncio.create_task(self._load_and_watch())

    async def ready(self) -> Engine:
        """Wait out a load or a check."""
        await self._settled.wait()
        if self.state != "ok":
            raise RequestError(503, f"the engine is dead: {self.failure}" if self.failure else "the server is stopping")
        return self.engine

    async def claim(self, idle_s: float) -> Lease:
        """The engine, or a 409 at once. Another client may take it after `idle_s` with no `renew` and no work."""
        if self.lease and not self.lease.expired:
            with suppress(TimeoutError):
                await asyncio.wait_for(self.lease.closed.wait(), _HANDOVER_S)
        await self.ready()
        if self.lease and not self.lease.expired:
            self.metrics.refused.inc()
            raise RequestError(409, "the server holds one conversation at a time, and another client has it")
        if self.lease:
            self.lease.close("idle_timeout")
        self._lease = Lease(self, idle_s)
        return self._lease

    async def begin(self, lease: Lease, options: Options, *, chat: bool) -> Live:
        """Start a conversation, for `Lease.begin`."""
        await self.ready()
        if not lease.closed.is_set():
            try:
                with self.metrics.start.time():
                    live = await self._start(options, self._failed, chat=chat)
            except StageError as error:
                self._failed(error)
                raise
            if not lease.closed.is_set():
                self.metrics.conversations.inc()
                return live
            live.close()
        raise RequestError(409, f"the session was closed ({lease.reason})")

    def stop(self) -> None:
        """Take no more clients, and end the lease."""
        if self.state != "dead":
            self._settle("stopping")
        if self.lease:
            self.lease.close("backend_error" if self.failure else "server_shutdown")

    async def close(self) -> None:
        """Close the engine, without waiting long: a stage may be seconds deep in native code, or stuck."""
        self.stop()
        if self._task:
            self._task.cancel()
        if self._checking:
            self._checking.cancel()
        if hasattr(self, "engine"):
            with suppress(TimeoutError):
                await asyncio.wait_for(asyncio.to_thread(self.engine.close), _CLOSE_S)

    async def _load_and_watch(self) -> None:
        began = time.monotonic()
        try:
            self.engine = await asyncio.to_thread(self._load)
        except Exception as error:
            return self._die(error)
        self.description = self.engine.describe()
        self.metrics.load.set(time.monotonic() - began)
        for name in self.description["stages"]:
            self.metrics.queue.labels(name).set_function(partial(self._fill, name))
        if self.state == "loading":
            self._settle("ok")
        # A stage may be stuck with no client left to hear of it.
        while not (stall := self.engine.stall):
            await asyncio.sleep(TICK_S)
        self._die(stall)

    def _fill(self, stage: str) -> int:
        return self._live.queue_fill().get(stage, 0) if self._live else 0

    async def _start(self, options: Options, failed: Callable[[StageError], None], *, chat: bool) -> Live:
        live = Live(self.description["frame_samples"], self.metrics, failed)
        converse = self.engine.chat if chat else self.engine.start

        def start() -> None:
            # If the caller was cancelled meanwhile, the next start closes what this one leaves open.
            with self._starting:
                if self._live:
                    self._live.close()
                live.conversation = converse(live.observe, options)
                self._live = live

        limit_s = self.engine.settings.stall_timeout or COMPUTING_S  # a new voice is made outside the stages
        try:
            await asyncio.wait_for(asyncio.to_thread(start), limit_s)
        except TimeoutError:
            raise no_progress("starting", 0, limit_s) from None
        return live

    def _failed(self, error: StageError) -> None:
        if status_of(error) < 500:  # the client asked for more than the context holds
            return
        self.metrics.failures.labels(error.stage).inc()
        if isinstance(error, StalledError):
            self._die(error)
        elif self.state == "ok":
            self.state = "checking"
            self._settled.clear()
            self._checking = asyncio.create_task(self._check())

    async def _check(self) -> None:
        """Find out whether the engine still works, by putting a little through every stage. Clients wait meanwhile."""
        pictures = (np.zeros((56, 56, 3), np.uint8),) if "pictures" in self.engine.abilities else ()
        try:
            if "duplex" in self.engine.abilities:
                live = await self._start(Options(), failed=lambda _: None, chat=False)
                await live.push(Frame(np.zeros(INPUT_RATE, np.float32), pictures))
                async for update in live.updates():
                    if update.answered_ms is not None:
                        live.close()
            live = await self._start(Options(), failed=lambda _: None, chat=True)
            await live.ask([Message("user", "Hello.")], max_tokens=4)
            async for update in live.updates():
                if isinstance(update.event, Speech | Finished):
                    live.close()
        except OmniError as error:
            if status_of(error) == 500:
                self._die(error)
        if self.state == "checking":
            self._settle("ok")

    def _die(self, error: Exception) -> None:
        self.failure = self.failure or error
        self._settle("dead")
        self.died.set()

    def _settle(self, state: State) -> None:
        self.state = state
        self._settled.set()
