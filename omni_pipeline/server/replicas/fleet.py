"""The replicas as the front sees them: which are up, which are taken, and their life on Ray Serve."""

from __future__ import annotations

import asyncio
import logging
import socket
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

import ray
from prometheus_client import Gauge
from ray import serve

from omni_pipeline.errors import OmniError
from omni_pipeline.runtime.placement import format_cpus
from omni_pipeline.server.errors import RequestError
from omni_pipeline.server.host import Host
from omni_pipeline.server.replicas.binding import Allotment, allot
from omni_pipeline.server.replicas.replica import Replica, Status
from omni_pipeline.settings import Settings

_HANDOVER_S = 0.3  # a client that hangs up and calls again may be quicker than its own goodbye
_RETRY_S = 1
_CLOSE_S = 20
_CARDS: dict[str, dict[str, Any]] = {"GPU": {"num_gpus": 1}, "NPU": {"resources": {"NPU": 1}}}
_log = logging.getLogger(__name__)


@dataclass(eq=False)
class Slot:
    """A deployment of one replica, so that the front and not Serve's router chooses who gets a conversation."""

    name: str
    allotment: Allotment
    handle: Any = None
    status: Status = field(default_factory=Status)
    holders: set[str] = field(default_factory=set)  # its connection, and for a moment the idle one that gives way
    has_loaded: bool = False

    @property
    def up(self) -> bool:
        return self.status.description is not None


def _no_engine() -> NoReturn:
    raise AssertionError("the front loads no engine")


class Fleet(Host):
    """Stands where the host does in the front's own application, which gets the clients that no replica can take."""

    def __init__(self, settings: Settings, count: int, port: int, *, own_ray: bool) -> None:
        super().__init__(_no_engine)
        nodes = ray.nodes()  # type: ignore[no-untyped-call]
        machines = [(node["NodeManagerAddress"], node["Resources"]) for node in nodes if node["Alive"]]
        # Serve's applications outlive a front that is killed. By these names the next one replaces them.
        prefix = f"omni-pipeline-{socket.gethostname()}-{port}"
        self.slots = [Slot(f"{prefix}-{n}", allotment) for n, allotment in enumerate(allot(settings, count, machines))]
        paths = {name: value.absolute() for name, value in settings if isinstance(value, Path)}
        self._settings = settings.changed(paths)
        self._own_ray = own_ray
        self.metrics.active.set_function(lambda: sum(bool(slot.holders) for slot in self.slots))
        up = Gauge("omni_replicas_ready", "Replicas that are loaded and alive", registry=self.metrics.registry)
        up.set_function(lambda: sum(slot.up for slot in self.slots))

    def open(self) -> None:
        self._task = asyncio.create_task(self._run())

    async def take(self, key: str) -> Slot | None:
        """A free replica, or else one whose client has long been idle. Waits out the first load."""
        await self._settled.wait()
        deadline = time.monotonic() + _HANDOVER_S
        while self.state == "ok" and time.monotonic() < deadline:
            usable = [slot for slot in self.slots if slot.up and len(slot.holders) <= int(slot.status.idle)]
            if slot := min(usable, key=lambda each: len(each.holders), default=None):
                slot.holders.add(key)
                return slot
            await asyncio.sleep(0.02)
        return None

    async def running(self) -> list[Slot]:
        await self._settled.wait()
        return [slot for slot in self.slots if slot.up]

    async def ready(self) -> NoReturn:
        """Say why there is no replica. Only a request that found none gets here."""
        await self._settled.wait()
        if self.failure or self.state == "stopping":
            raise RequestError(503, str(self.failure or "the server is stopping"))
        down = sum(not slot.up for slot in self.slots)
        self.metrics.refused.inc()
        if down == len(self.slots):
            raise RequestError(503, "every replica is restarting; try again later")
        restarting = f" or restarting ({down})" if down else ""
        raise RequestError(409, f"all {len(self.slots)} replicas are busy{restarting}; try again later")

    async def close(self) -> None:
        self.stop()
        if self._task:
            self._task.cancel()
        if self._own_ray:
            return ray.shutdown()  # type: ignore[no-any-return]
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.to_thread(self._remove), _CLOSE_S)

    async def _run(self) -> None:
        try:
            await asyncio.to_thread(self._deploy)
            await asyncio.gather(*map(self._watch, self.slots))
        except Exception as error:
            self._die(error)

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
                max_ongoing_requests=1000,  # calls, of which one conversation makes many
                health_check_period_s=1,
                graceful_shutdown_wait_loop_s=0.2,
                graceful_shutdown_timeout_s=1,
                logging_config=quiet,
            )
            application = deployment.bind(self._settings, allotment)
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
        if status.failure and not slot.has_loaded:  # most likely the settings' fault, which no restart mends
            raise OmniError(f"{name}: {status.failure}")
        if status.failure and status != before:
            _log.warning("warning: %s is lost, and will be started again: %s", name, status.failure)
        elif status.description and not before.description:
            slot.has_loaded = True
            llm = status.description["stages"]["llm"]
            cpus = f", CPUs {format_cpus(llm['cpus'])}" if llm["cpus"] else ""
            _log.info("%s is ready: %s on %s%s", name, status.description["engine"], llm["device"], cpus)
        if self.state in ("ok", "checking") or (self.state == "loading" and all(s.has_loaded for s in self.slots)):
            self._settle("ok" if any(each.up for each in self.slots) else "checking")
