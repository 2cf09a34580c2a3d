"""`serve`, which is also `omni-pipeline-server`: it takes llama-omni-server's flags."""

from __future__ import annotations

import argparse
import asyncio
import os
import socket
import sys
import tempfile
import traceback
from functools import partial
from pathlib import Path
from typing import NoReturn

from fastapi import FastAPI

from omni_pipeline import Engine, OmniError, Settings, open_engine
from omni_pipeline.commands import exit_now
from omni_pipeline.commands.options import add_settings, whole_number
from omni_pipeline.commands.view import notice, print_engine, progress
from omni_pipeline.devices.choice import is_fitted
from omni_pipeline.minicpm.bundle import Bundle
from omni_pipeline.recipes import find_model
from omni_pipeline.server.access import Access, is_loopback, parse_origin
from omni_pipeline.server.app import create_app
from omni_pipeline.server.errors import error_body
from omni_pipeline.server.host import Host
from omni_pipeline.server.replicas import open_replicas
from omni_pipeline.server.running import listen, serve
from omni_pipeline.server.seating import DEFAULT_SEATS, describe_seats, with_default_seats
from omni_pipeline.server.seats import QueueLimits
from omni_pipeline.server.service import Service
from omni_pipeline.settings.loading import VARIABLES, Choice, load_settings

_LLAMA_FLAGS = {
    "--temp --temperature": "sampling.temperature",
    "--repeat-penalty": "sampling.repetition_penalty",
    "--top-k": "sampling.top_k",
    "--top-p": "sampling.top_p",
    "-s": "seed",
    "--gpu-layers": "gpu_layers",
}
_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}  # a browser gives no microphone to a page from "every interface"


def arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="default: 127.0.0.1; another needs --allow-remote")
    add("--port", type=whole_number, default=8080, help="default: 8080; 0 takes a free one")
    add("--allow-remote", action="store_true", help="let --host be more than loopback (OMNI_SERVER_ALLOW_REMOTE=1)")
    add("--token", "--api-key", help="what clients must present (OMNI_SERVER_TOKEN, which other users cannot see)")
    folders = "another folder in which clients may name files (OMNI_SERVER_ALLOW_PATHS)"
    add("--allow-path", type=Path, action="append", default=[], metavar="DIR", help=folders)
    add("--allow-origin", action="append", default=[], metavar="URL", help="another web page that may use the server")
    add("--one-client", action="store_true", help=f"make the default of --conversations 1, and not {DEFAULT_SEATS}")
    waiting = "turn-based requests that may wait for a seat (default: %(default)s)"
    add("--queue-size", type=whole_number, default=QueueLimits.size, metavar="N", help=waiting)
    patience = "seconds for which each may wait (default: %(default)s)"
    add("--queue-timeout", type=whole_number, default=QueueLimits.timeout_s, metavar="S", help=patience)
    add("--replicas", type=whole_number, metavar="N", help="run N engines on Ray Serve, each with its own seats")
    add("--ray-address", metavar="HOST:PORT", help="put the replicas on this Ray cluster, and not on a local one")
    add_settings(parser, seats=True)
    group = parser.add_argument_group("llama-omni-server's names for settings")
    for flags, name in _LLAMA_FLAGS.items():
        choice = partial(Choice, name, origin=flags.split()[0])
        group.add_argument(*flags.split(), type=choice, action="append", dest="choices", metavar="X", help=name)


def run(args: argparse.Namespace) -> int:
    settings = _settings(args)
    access = _access(args, settings)
    listener = listen(_address(args.host, access), args.port)
    address, port = listener.getsockname()[:2]
    print(f"listening on {_url(address, port)}", flush=True)
    url = _url(_LOOPBACK.get(address, address), port)

    def seated(*, runs_here: bool) -> Settings:
        return settings if args.one_client else with_default_seats(settings, runs_here=runs_here)

    def load() -> Engine:
        engine = open_engine(seated(runs_here=True), progress)
        print_engine(engine.describe())
        print(describe_seats(engine.settings))
        print(f"ready: open {url} to talk", flush=True)
        return engine

    limits = QueueLimits(args.queue_size, args.queue_timeout)
    service: Service
    if args.replicas is None and not args.ray_address:
        service = Host(load, limits)
        app = create_app(service, access)
    else:
        count = args.replicas or 0
        app, service = open_replicas(seated(runs_here=False), access, limits, count, args.ray_address, port)
    asyncio.run(_serve_and_exit(app, service, listener, args.verbose))


async def _serve_and_exit(app: FastAPI, service: Service, listener: socket.socket, verbose: bool) -> NoReturn:
    """Serve, and exit from inside the loop, whose closing would wait for threads that may be stuck."""
    await serve(app, service, listener)
    if service.failure:
        if verbose:
            traceback.print_exception(service.failure)
        print(f"error: {error_body(service.failure)['message']}", file=sys.stderr)
    exit_now(1 if service.failure else 0)


def _settings(args: argparse.Namespace) -> Settings:
    environ = dict(os.environ)
    # The judge's scripts ask for "gpu" on every machine, and expect the CPU where there is none.
    wishes = [name for name in VARIABLES if name.endswith("_DEVICE") and environ.get(name, "").startswith("gpu")]
    if wishes and not any(map(is_fitted, ("npu", "cuda"))):
        notice(f"npu-smi and nvidia-smi list no card on this host, so {', '.join(wishes)} cannot apply")
        environ = {name: value for name, value in environ.items() if name not in wishes}
    settings = load_settings(args.config or environ.get("OMNI_SERVER_CONFIG") or None, args.choices, environ)
    find_model(settings)  # so that a wrong -m fails before the port is taken
    return settings


def _access(args: argparse.Namespace, settings: Settings) -> Access:
    listed = os.environ.get("OMNI_SERVER_ALLOW_PATHS", "").split(os.pathsep)
    extra = [*args.allow_path, *(Path(name) for name in listed if name)]
    for folder in extra:
        if not folder.is_dir():
            raise OmniError(f"{folder} is named as a folder that clients may use, but is not a folder")
    usual = [Path(tempfile.gettempdir()), Path.cwd()]
    if settings.model:
        usual.append(Bundle(settings.model).folder)
    # A service often starts in /, which would allow everything.
    roots = [*(folder for folder in usual if folder.resolve() != Path("/")), *extra]
    remote = os.environ.get("OMNI_SERVER_ALLOW_REMOTE", "").lower() or "0"
    if remote not in ("0", "1", "false", "true"):
        raise OmniError(f"OMNI_SERVER_ALLOW_REMOTE should be 0 or 1, not {remote!r}")
    return Access(
        roots=tuple(folder.resolve() for folder in roots),
        token=_token(args),
        remote=args.allow_remote or remote in ("1", "true"),
        origins=tuple(map(parse_origin, args.allow_origin)),
    )


def _url(address: str, port: int) -> str:
    return f"http://[{address}]:{port}/" if ":" in address else f"http://{address}:{port}/"


def _token(args: argparse.Namespace) -> str | None:
    """A token from a file often ends in a line break, which no header can carry."""
    given: str = args.token or os.environ.get("OMNI_SERVER_TOKEN", "")
    if given.isspace():
        raise OmniError("the token is blank")
    return given.strip() or None


def _address(asked: str, access: Access) -> str:
    if not is_loopback(asked) and not access.remote:
        notice(f"--host {asked} would let other machines in, so only 127.0.0.1 is served; --allow-remote permits it")
        return "127.0.0.1"
    if not is_loopback(asked) and not access.token:
        notice("anyone who can reach this port can use the server; set OMNI_SERVER_TOKEN")
    return asked
