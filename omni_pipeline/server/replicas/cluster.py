"""Starts a Ray that keeps to this machine, or joins a cluster. Nothing may import Ray before this."""

from __future__ import annotations

import logging
import os
import secrets
import socket
from urllib.parse import urlsplit

from omni_pipeline.errors import OmniError
from omni_pipeline.server.access import is_loopback

# Despite its name this holds on Linux too. Without it Ray takes the address that routes to 8.8.8.8, even when it is
# given 127.0.0.1, and listens on every interface.
_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
_LOCAL = {
    "RAY_AUTH_MODE": "token",  # whoever can reach Ray's ports can run code
    "RAY_SERVE_ENABLE_HA_PROXY": "0",  # these three open ports of their own
    "RAY_SERVE_ENABLE_DIRECT_INGRESS": "0",
    "RAY_SERVE_THROUGHPUT_OPTIMIZED": "0",
    "RAY_worker_niceness": "0",  # not 15: replicas work in real time
}
_CONNECT_S = 5
_OBJECT_STORE_BYTES = 2**30  # only messages pass through it


def connect(address: str | None) -> None:
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    try:
        if address is None:
            _start_local()
        else:
            _join(address)
    except (OSError, RuntimeError, ValueError) as error:
        what = f"be reached at {address}" if address else "start"
        raise OmniError(f"Ray cannot {what}: {error}") from None


def confine_replica() -> None:
    """Keep a starting replica's gRPC port on loopback: Serve opens it everywhere, whatever the node's address."""
    import ray
    from ray.serve._private import replica

    if is_loopback(ray.util.get_node_ip_address()):  # type: ignore[no-untyped-call]
        add_port = vars(replica)["add_port_to_grpc_server"]
        vars(replica)["add_port_to_grpc_server"] = lambda server, _: add_port(server, "127.0.0.1:0")


def _start_local() -> None:
    os.environ.update(_LOOPBACK | _LOCAL)
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    import ray
    from ray._private import ray_constants
    from ray._private.node import Node

    if ray_constants.ENABLE_RAY_CLUSTER:
        raise RuntimeError("it was imported too early to be kept on loopback")
    # Even with the dashboard and usage reporting off, the dashboard's process asks the clouds' metadata services
    # where it runs. No option stops that, and Serve does not need the process. A TPU would be looked up there too.
    if not hasattr(Node, "start_api_server"):
        raise RuntimeError(f"version {ray.__version__} cannot be kept from starting its dashboard")
    Node.start_api_server = lambda *_, **__: None  # type: ignore[method-assign]
    ray.init(
        "local",
        num_cpus=1,  # Ray starts an idle worker for each, and replicas reserve none
        resources={"TPU": 0},
        object_store_memory=_OBJECT_STORE_BYTES,
        include_dashboard=False,
        logging_level=logging.ERROR,
        log_to_driver=False,
    )


def _join(address: str) -> None:
    head = urlsplit(f"//{address}")
    if not (head.hostname and head.port):
        raise ValueError("--ray-address should be HOST:PORT")
    if is_loopback(head.hostname):
        os.environ.update(_LOOPBACK)
    # Ray itself retries a wrong address for many minutes.
    socket.create_connection((head.hostname, head.port), _CONNECT_S).close()
    os.environ.setdefault("RAY_NUM_REDIS_GET_RETRIES", "2")
    os.environ.setdefault("RAY_py_gcs_connect_timeout_s", str(_CONNECT_S))
    import ray

    ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
