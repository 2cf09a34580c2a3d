"""One replica as the front sees it: its last status, and the connections that it has been given."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from omni_pipeline.server.replicas.binding import Allotment
from omni_pipeline.server.replicas.replica import Status


@dataclass(eq=False)
class Slot:
    """A deployment of one replica, so that the front and not Serve's router chooses who gets a conversation."""

    name: str
    allotment: Allotment
    handle: Any = None
    status: Status = field(default_factory=Status)
    connections: dict[str, bool] = field(default_factory=dict)  # by key: whether it is a socket, which may last
    has_loaded: bool = False

    @property
    def up(self) -> bool:
        return self.status.description is not None

    @property
    def load(self) -> int:
        """Its connections that have a seat or want one."""
        return len(self.connections.keys() - self.status.idle)

    @property
    def sockets(self) -> int:
        return sum(is_socket for key, is_socket in self.connections.items() if key not in self.status.idle)
