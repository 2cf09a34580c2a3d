"""What Ray Serve runs: an engine behind the ordinary application, which gets its ASGI messages as Ray calls."""

from __future__ import annotations

import asyncio
import math
import os
import socket
from collections.abc import AsyncIterator, Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from starlette.types import Message, Scope

from omni_pipeline.engine.engine import Engine, open_engine
from omni_pipeline.server.access import Access
from omni_pipeline.server.app import create_app
from omni_pipeline.server.errors import message_of
from omni_pipeline.server.host import Host
from omni_pipeline.server.lease import Lease
from omni_pipeline.server.replicas.binding import Allotment, settle_in
from omni_pipeline.server.replicas.cluster import confine_replica
from omni_pipeline.server.seating import describe_seats
from omni_pipeline.server.seats import QueueLimits
from omni_pipeline.settings import Settings

_LOOK_S = 0.1
_QUEUE = 8  # messages, each way
_KEY: ContextVar[str] = ContextVar("key")  # the front's name for the connection that is being served


@dataclass(frozen=True)
class Status:
    process: str = ""  # its machine and id
    description: dict[str, Any] | None = None  # of the engine, while that is loaded and alive
    about: dict[str, Any] | None = None  # the same, for a page
    failure: str = ""
    seats: str = ""  # their number and cost, in words
    taken: int = 0  # seats
    waiting: int = 0  # requests
    # The connections that need no seat, or would give theirs up. By key, since the front may have newer ones by now.
    idle: frozenset[str] = frozenset()
    refused: int = 0  # clients, since it started


class KeyedHost(Host):
    """It knows which connection each lease belongs to."""

    def __init__(self, load: Callable[[], Engine], limits: QueueLimits) -> None:
        super().__init__(load, limits)
        self._keys: WeakKeyDictionary[Lease, str] = WeakKeyDictionary()

    async def lease(self, idle_s: float = math.inf) -> Lease:
        lease = await super().lease(idle_s)
        self._keys[lease] = _KEY.get()
        return lease

    def idle_keys(self) -> frozenset[str]:
        queued = self.seats.queued
        idle = [lease for lease in self.leases.values() if (lease.expired if lease.seated else lease not in queued)]
        return frozenset(self._keys[lease] for lease in idle)


class Replica:
    async def __init__(self, settings: Settings, limits: QueueLimits, allotment: Allotment) -> None:  # type: ignore[misc]
        confine_replica()
        self._seats = ""

        def load() -> Engine:
            engine = open_engine(settle_in(allotment, settings))
            self._seats = describe_seats(engine.settings)
            return engine

        self._host = KeyedHost(load, limits)
        self._app = create_app(self._host, Access(), files=False)  # the front has checked the client
        self._inboxes: dict[str, asyncio.Queue[Message]] = {}
        self._reported = False
        self._host.open()

    async def check_health(self) -> None:
        """Fail once the front has been told why the engine died, so that Serve replaces this replica."""
        if self._reported:
            raise RuntimeError(f"the engine is dead: {self._host.failure}")

    async def watch(self) -> AsyncIterator[Status]:
        """Each change of status. The call breaks off at once if the process is killed."""
        host = self._host
        last = None
        process = f"process {os.getpid()} on {socket.gethostname()}"
        while not host.failure:
            status = Status(
                process,
                None if host.state == "loading" else host.description,
                None if host.state == "loading" else host.about,
                seats=self._seats,
                taken=len(host.seats.holders),
                waiting=len(host.seats.queued),
                idle=host.idle_keys(),
                refused=host.seats.refused,
            )
            if status != last:
                yield status
            last = status
            await asyncio.sleep(_LOOK_S)
        self._reported = True
        host.stop()
        yield Status(process, failure=message_of(host.failure))

    async def connect(self, key: str, scope: Scope, first: Message) -> AsyncIterator[Message | None]:
        """What the application sends, after a None which says that `deliver` may be called."""
        inbox = asyncio.Queue[Message](_QUEUE)
        outbox = asyncio.Queue[Message | None](_QUEUE)
        self._inboxes[key] = inbox
        inbox.put_nowait(first)

        async def run() -> None:
            _KEY.set(key)
            try:
                await self._app(scope, inbox.get, outbox.put)
            finally:
                if key in self._inboxes:
                    await outbox.put(None)

        task = asyncio.create_task(run())
        try:
            yield None
            while message := await outbox.get():
                yield message
            await task
        finally:
            del self._inboxes[key]
            task.cancel()
            while not inbox.empty():  # a `deliver` may be waiting for room
                inbox.get_nowait()

    async def deliver(self, key: str, message: Message) -> None:
        if key in self._inboxes:
            await self._inboxes[key].put(message)
