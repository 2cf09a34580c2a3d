"""What Ray Serve runs: an engine behind the ordinary application, which gets its ASGI messages as Ray calls."""

from __future__ import annotations

import asyncio
import os
import socket
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

from starlette.types import Message, Scope

from omni_pipeline.engine.engine import Engine, open_engine
from omni_pipeline.server.access import Access
from omni_pipeline.server.app import create_app
from omni_pipeline.server.errors import message_of
from omni_pipeline.server.host import Host
from omni_pipeline.server.replicas.binding import Allotment, settle_in
from omni_pipeline.server.replicas.cluster import confine_replica
from omni_pipeline.server.seating import describe_seats
from omni_pipeline.server.seats import QueueLimits
from omni_pipeline.settings import Settings

_LOOK_S = 0.1
_QUEUE = 8  # messages, each way


@dataclass(frozen=True)
class Status:
    process: str = ""  # its machine and id
    description: dict[str, Any] | None = None  # of the engine, while that is loaded and alive
    about: dict[str, Any] | None = None  # the same, for a page
    failure: str = ""
    seats: str = ""  # their number and cost, in words
    taken: int = 0  # seats
    waiting: int = 0  # requests
    idle: int = 0  # connections that need no seat, or would give theirs up
    refused: int = 0  # clients, since it started


class Replica:
    async def __init__(self, settings: Settings, limits: QueueLimits, allotment: Allotment) -> None:  # type: ignore[misc]
        confine_replica()
        self._seats = ""

        def load() -> Engine:
            engine = open_engine(settle_in(allotment, settings))
            self._seats = describe_seats(engine.settings)
            return engine

        self._host = Host(load, limits)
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
            queued = host.seats.queued
            status = Status(
                process,
                None if host.state == "loading" else host.description,
                None if host.state == "loading" else host.about,
                seats=self._seats,
                taken=len(host.seats.holders),
                waiting=len(queued),
                idle=sum(lease.expired if lease.seated else lease not in queued for lease in host.leases.values()),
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
