"""Many engines: this process takes the connections, and Ray Serve keeps an engine alive on each card."""

from __future__ import annotations

from importlib.util import find_spec

from fastapi import FastAPI

from omni_pipeline.errors import OmniError
from omni_pipeline.server.access import Access
from omni_pipeline.server.replicas.binding import check_free
from omni_pipeline.server.seats import QueueLimits
from omni_pipeline.server.service import Service
from omni_pipeline.settings import Settings


def open_replicas(
    settings: Settings, access: Access, limits: QueueLimits, count: int, address: str | None, port: int
) -> tuple[FastAPI, Service]:
    """Start Ray, or join the cluster at `address`. Call it on the main thread, whose end Ray's processes share."""
    if count < 1:
        raise OmniError("--replicas should be 1 or more, and --ray-address needs it")
    check_free(settings)
    if not find_spec("ray"):
        raise OmniError("--replicas needs Ray Serve: pip install 'ray[serve]'")
    from omni_pipeline.server.replicas.cluster import connect

    connect(address)
    from omni_pipeline.server.replicas.fleet import Fleet
    from omni_pipeline.server.replicas.relay import front_app

    fleet = Fleet(settings, limits, count, port, own_ray=address is None)
    return front_app(fleet, access), fleet
