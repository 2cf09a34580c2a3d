"""The replicas as the front sees them: which are up, how full each is, and their life on Ray Serve."""

from __future__ import annotations

import asyncio
import logging
import socket
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import ray
from prometheus_client import Gauge
from ray import serve

from omni_pipeline.errors import OmniError
from omni_pipeline.runtime.placement import format_cpus
from omni_pipeline.server.errors import RequestError
from omni_pipeline.server.metrics import Metrics
from omni_pipeline.server.replicas.binding import allot
from omni_pipeline.server.replicas.replica import Replica, Status
from omni_pipeline.server.replicas.slot import Slot
from omni_pipeline.server.seats import HANDOVER_S, QueueLimits
from omni_pipeline.server.service import Service
from omni_pipeline.settings import Settings

_RETRY_S = 1
_CLOSE_S = 20
_CARDS: dict[str, dict[str, Any]] = {"GPU": {"num_gpus": 1}, "NPU": {"resources": {"NPU": 1}}}
_log = logging.getLogger(__name__)


class Fleet(Service):
    """It only spreads the clients. Each replica admits, queues or refuses its own, as a single server does."""

    def __init__(self, settings: Settings, limits: QueueLimits, count: int, port: int, *, own_ray: bool) -> None:
        super().__init__(Metrics())
        nodes = ray.nodes()  # type: ignore[no-untyped-call]
        machines = [(node["NodeManagerAddress"], node["Resources"]) for node in nodes if node["Alive"]]
        # Serve's applications outlive a front that is killed. By these names the next one replaces them.
        prefix = f"omni-pipeline-{socket.gethostname()}-{port}"
        self.slots = [Slot(f"{prefix}-{n}", allotment) for n, allotment in enumerate(allot(settings, count, machines))]
        paths = {name: value.absolute() for name, value in settings if isinstance(value, Path)}
        self._settings = settings.changed(paths)
        self._own_ray = own_ray
        self._limits = limits
        self._task: asyncio.Task[None] | None = None
        self.metrics.seats.set_function(lambda: settings.conversations * sum(slot.up for slot in self.slots))
        self.metrics.active.set_function(lambda: sum(slot.status.taken for slot in self.slots))
        self.metrics.waiting.set_function(lambda: sum(slot.status.waiting for slot in self.slots))
        up = Gauge("omni_replicas_ready", "Replicas that are loaded and alive", registry=self.metrics.registry)
        up.set_function(lambda: sum(slot.up for slot in self.slots))

    @property
    def about(self) -> dict[str, Any]:
        return next(slot.status.about for slot in self.slots if slot.status.about)

    @property
    def free_seats(self) -> int:
        return sum(max(self._settings.conversations - slot.load, 0) for slot in self.slots if slot.up)

    def open(self) -> None:
        self._task = asyncio.create_task(self._run())

    async def choose(self, key: str, *, is_socket: bool) -> Slot:
        """The replica with most room. A request that must queue avoids those whose every seat may last a whole call."""
        seats = self._settings.conversations
        deadline = time.monotonic() + HANDOVER_S
        while True:
            running = await self.running()
            slot = min(running, key=lambda each: each.load)
            if slot.load < seats or time.monotonic() >= deadline:
                break
            await asyncio.sleep(0.02)
        if slot.load >= seats and not is_socket:
            slot = min(running, key=lambda each: (each.sockets >= seats, each.load))
        slot.connections[key] = is_socket
        return slot

    async def running(self) -> list[Slot]:
        """The replicas that are up, of which there is at least one. It waits out the first load."""
        if self.state == "checking":
            raise RequestError(503, "every replica is restarting; try again later")
        await self.ready()
        return [slot for slot in self.slots if slot.up]

    async def close(self) -> None:
        self.stop()
        if self._task:
            self._task.cancel()
        if self._own_ray:
            return ray.shutdown()  # type: ignore[no-any-return]
        with suppress(TimeoutError):
            async with asyncio.timeout(_CLOSE_S):
                await asyncio.to_thread(self._remove)

    async def _run(self) -> None:
        try:
            await asyncio.to_thread(self._deploy)
            await asyncio.gather(*map(self._watch, self.slots))
        except Exception as error:
            self.die(error)

    def _deploy(self) -> None:
        # No proxy and no route: a replica can be reached through this process alone, and so through its guard.
        quiet = {"log_level": "ERROR", "enable_access_log": False}
        logging.getLogger("ray.serve").disabled = True  # its own errors reach us as exceptions
        serve.start(proxy_location="Disabled", logging_config=quiet if self._own_ray else None)
        targets = []
        for slot in self.slots:
            allotment = slot.allotment
            place = _CARDS[allotment.card] if allotment.card else {"resources": {f"node:{allotment.machine}": 0.001}}
            deployment = serve.deployment(
                Replica,
                ray_actor_options={"num_cpus": 0, **place},
                max_ongoing_requests=10_000,  # calls, of which one conversation makes many
                health_check_period_s=1,
                graceful_shutdown_wait_loop_s=0.2,
                graceful_shutdown_timeout_s=1,
                logging_config=quiet,
            )
            application = deployment.bind(self._settings, self._limits, allotment)
            targets.append(serve.RunTarget(application, slot.name, route_prefix=None))
        for slot, handle in zip(self.slots, serve.run_many(targets), strict=True):
            slot.handle = handle

    def _remove(self) -> None:
        # A call that does not block may not even have been sent when this process exits, so a second round waits.
        for blocking in (False, True):
            for slot in self.slots:
                serve.delete(slot.name, _blocking=blocking)

    async def _watch(self, slot: Slot) -> None:
        """Follow a replica's status. A call waits while Serve starts the replica again."""
        while True:
            with suppress(ray.exceptions.RayError, serve.exceptions.RayServeException):
                async for status in slot.handle.options(stream=True).watch.remote():
                    self._note(slot, status)
            if slot.status.process and not slot.status.failure:
                self._note(slot, Status(slot.status.process, failure="its process ended"))
            await asyncio.sleep(_RETRY_S)

    def _note(self, slot: Slot, status: Status) -> None:
        name = f"replica {self.slots.index(slot)} ({status.process})"
        before = slot.status
        slot.status = status
        self.metrics.refused.inc(max(status.refused - before.refused, 0))
        if status.failure and not slot.has_loaded:  # most likely the settings' fault, which no restart mends
            raise OmniError(f"{name}: {status.failure}")
        if status.failure and status != before:
            _log.warning("warning: %s is lost, and will be started again: %s", name, status.failure)
        elif status.description and not before.description:
            slot.has_loaded = True
            llm = status.description["stages"]["llm"]
            cpus = f", CPUs {format_cpus(llm['cpus'])}" if llm["cpus"] else ""
            engine = status.description["engine"]
            _log.info("%s is ready: %s on %s%s; %s", name, engine, llm["device"], cpus, status.seats)
        if self.state in ("ok", "checking") or (self.state == "loading" and all(s.has_loaded for s in self.slots)):
            self.enter("ok" if any(each.up for each in self.slots) else "checking")
