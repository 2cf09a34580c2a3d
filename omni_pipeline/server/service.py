"""What stands behind the port, be it one engine or a fleet of replicas, and its state of health."""

from __future__ import annotations

import asyncio
from abc import ABC, abstractmethod
from typing import Any, Literal

from omni_pipeline.server.errors import RequestError
from omni_pipeline.server.metrics import Metrics

State = Literal["loading", "ok", "checking", "dead", "stopping"]


class Service(ABC):
    """Use it from one event loop."""

    def __init__(self, metrics: Metrics) -> None:
        self.state: State = "loading"
        self.failure: Exception | None = None
        self.died = asyncio.Event()
        self.metrics = metrics
        self.metrics.ready.set_function(lambda: self.state == "ok")
        self._settled = asyncio.Event()  # neither loading nor checking

    @property
    @abstractmethod
    def about(self) -> dict[str, Any]:
        """What a page needs to know of the engine. It is there while the state is `ok`."""

    @property
    @abstractmethod
    def free_seats(self) -> int:
        """How many live calls would be admitted now."""

    @abstractmethod
    def open(self) -> None:
        """Load in the background, so that health answers meanwhile."""

    @abstractmethod
    async def close(self) -> None: ...

    def stop(self) -> None:
        """Take no more clients."""
        if self.state != "dead":
            self.enter("stopping")

    async def ready(self) -> None:
        """Wait out a load or a check."""
        while self.state in ("loading", "checking"):
            await self._settled.wait()
        if self.state != "ok":
            raise RequestError(503, f"the engine is dead: {self.failure}" if self.failure else "the server is stopping")

    def enter(self, state: State) -> None:
        self.state = state
        if state in ("loading", "checking"):
            self._settled.clear()
        else:
            self._settled.set()

    def die(self, error: Exception) -> None:
        self.failure = self.failure or error
        self.enter("dead")
        self.died.set()
