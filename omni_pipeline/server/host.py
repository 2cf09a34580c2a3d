"""The process's one engine: loading it, lending its seats to clients, and noticing its death."""

from __future__ import annotations

import asyncio
import gc
import math
import time
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from typing import Any

import numpy as np

from omni_pipeline import Engine, Finished, Frame, Message, Options, Speech
from omni_pipeline.errors import StageError, StalledError
from omni_pipeline.events import INPUT_RATE
from omni_pipeline.runtime.watchdog import TICK_S
from omni_pipeline.server.errors import status_of
from omni_pipeline.server.lease import Lease
from omni_pipeline.server.metrics import EngineMetrics
from omni_pipeline.server.seats import QueueLimits, Seats
from omni_pipeline.server.service import Service

_CLOSE_S = 1.5  # launchers send SIGKILL 5 s after SIGTERM


class Host(Service):
    """The engine and its clients. `load` is called once, on another thread."""

    engine: Engine
    description: dict[str, Any]
    metrics: EngineMetrics

    def __init__(self, load: Callable[[], Engine], limits: QueueLimits) -> None:
        super().__init__(EngineMetrics())
        self.leases: dict[str, Lease] = {}  # the open ones, by id
        self.seats = Seats(0, limits)  # counted once the engine is loaded
        self.metrics.seats.set_function(lambda: self.seats.count)
        self.metrics.active.set_function(lambda: len(self.seats.holders))
        self.metrics.waiting.set_function(lambda: len(self.seats.queued))
        self._load = load
        self._task: asyncio.Task[None] | None = None  # loads the engine, and then watches it
        self._checking: asyncio.Task[None] | None = None

    @property
    def about(self) -> dict[str, Any]:
        return {
            "name": self.description["engine"],
            "stages": list(self.description["stages"]),
            "frame_ms": 1000 * self.description["frame_samples"] // INPUT_RATE,
            "vision": "pictures" in self.engine.abilities,
        }

    @property
    def free_seats(self) -> int:
        return self.seats.count - sum(not holder.expired for holder in self.seats.holders)

    def open(self) -> None:
        self._task = asyncio.create_task(self._load_and_watch())

    async def lease(self, idle_s: float = math.inf) -> Lease:
        """A session, with no seat yet. It gives its seat to another after `idle_s` with no `renew` and no work."""
        await self.ready()
        lease = Lease(self, idle_s)
        self.leases[lease.id] = lease
        return lease

    def failed(self, lease: Lease, error: StageError) -> None:
        """A stage has ended this client's conversation. Its seat is used to find out whether the engine still works."""
        if status_of(error) < 500:  # the model cannot take what the client sent
            return
        checking = self._checking and not self._checking.done()
        if lease.id in self.leases:
            self.metrics.failures.labels(error.stage).inc()
        if isinstance(error, StalledError):
            self.die(error)
        elif self.state == "ok" and lease.seated and not checking and not lease.closed.is_set():
            checker = Lease(self, math.inf)
            self.seats.hand_over(lease, checker)
            if len(self.seats.holders) == 1:  # otherwise others are being served, and the check must not hold them up
                self.enter("checking")
            self._checking = asyncio.create_task(self._check(checker))

    def stop(self) -> None:
        """Take no more clients, and end every session."""
        super().stop()
        for lease in list(self.leases.values()):
            lease.close("backend_error" if self.failure else "server_shutdown")

    async def close(self) -> None:
        """Close the engine, without waiting long: a stage may be seconds deep in native code, or stuck."""
        self.stop()
        if self._task:
            self._task.cancel()
        if self._checking:
            self._checking.cancel()
        if hasattr(self, "engine"):
            with suppress(TimeoutError):
                async with asyncio.timeout(_CLOSE_S):
                    await asyncio.to_thread(self.engine.close)

    async def _load_and_watch(self) -> None:
        began = time.monotonic()
        try:
            self.engine = await asyncio.to_thread(self._load)
        except Exception as error:
            return self.die(error)
        gc.collect()
        gc.freeze()  # or every later collection would walk all of torch, while live conversations wait
        self.description = self.engine.describe()
        self.seats.count = self.engine.usage()["seats"]
        self.metrics.load.set(time.monotonic() - began)
        self.metrics.show_batches(lambda: self.engine.usage()["batches"])
        for name in self.description["stages"]:
            self.metrics.queue.labels(name).set_function(partial(self._fill, name))
        if self.state == "loading":
            self.enter("ok")
        # A stage may be stuck with no client left to hear of it.
        while not (stall := self.engine.stall):
            await asyncio.sleep(TICK_S)
        self.die(stall)

    def _fill(self, stage: str) -> int:
        return sum(lease.live.queue_fill().get(stage, 0) for lease in self.leases.values() if lease.live)

    async def _check(self, checker: Lease) -> None:
        """Put a little through every stage."""
        pictures = (np.zeros((56, 56, 3), np.uint8),) if "pictures" in self.engine.abilities else ()
        try:
            with closing(checker):
                if "duplex" in self.engine.abilities:
                    live = await checker.start(Options(), chat=False)
                    await live.push(Frame(np.zeros(INPUT_RATE, np.float32), pictures))
                    async for update in live.updates():
                        if update.answered_ms is not None:
                            live.close()
                live = await checker.start(Options(), chat=True)
                await live.ask([Message("user", "Hello.")], max_tokens=4)
                async for update in live.updates():
                    if isinstance(update.event, Speech | Finished):
                        live.close()
        except Exception as error:
            if status_of(error) == 500:
                self.die(error)
        if self.state == "checking":
            self.enter("ok")
