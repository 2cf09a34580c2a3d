"""Who may talk to the server, how much they may send, and which files they may name."""

from __future__ import annotations

import base64
import hmac
import ipaddress
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from omni_pipeline.errors import OmniError
from omni_pipeline.server.errors import RequestError, error_response

MAX_MESSAGE_BYTES = 128 * 2**20  # a WebSocket message, a request's body or a file; the Demo's own limit
MAX_CONTROL_BYTES = 2**20  # the body of a route that takes no media
_CONTROL_ROUTES = ("/v1/stream/", "/sessions/")
_OPEN_ROUTES = ("/", "/health", "/v1/health")
KEY_PROTOCOL = "openai-insecure-api-key."  # how OpenAI's clients send their key from a browser
# The judge and Comni name these inside their own checkouts, wherever those are.
_CLIENT_VOICES = (
    "assets/ref_audio/ref_minicpm_signature.wav",
    "assets/ref_audio/ref_en_dlc_1.wav",
    "assets/default_ref_audio/default_ref_audio.wav",
)


@dataclass(frozen=True)
class Access:
    roots: tuple[Path, ...] = ()  # a client's paths must lie under one of these
    token: str | None = field(default=None, repr=False)
    remote: bool = False  # clients may be on other machines
    origins: tuple[str, ...] = ()  # web pages, besides our own, that may drive the server

    def path(self, name: str | Path, *, voice: bool = False) -> Path:
        """Where a client's path really leads, if that is allowed. A refusal does not say whether it exists."""
        try:
            path = Path(os.path.realpath(name))
        except ValueError:
            raise RequestError(400, f"{name!r} is not a path") from None
        if any(path.is_relative_to(root.resolve()) for root in self.roots) or (voice and is_client_voice(path)):
            return path
        raise RequestError(403, f"{name} is outside the folders that clients may use; --allow-path adds one")

    def check(self, connection: HTTPConnection) -> None:
        host = connection.headers.get("host", "localhost")
        origin = connection.headers.get("origin")
        # A page can point a name of its own at this machine, so only an address or localhost proves anything.
        listed = any(urlsplit(each).netloc == host for each in self.origins)
        direct = _is_address(host)
        if not (direct or listed or self.remote):
            raise RequestError(403, f"this server answers to localhost, not to {host}; see --allow-remote")
        path = connection.scope["path"]
        if path.startswith("/page/"):  # a page that is refused needs its scripts to say so
            return
        own_page = direct and origin in (f"http://{host}", f"https://{host}")
        if origin is not None and not own_page and origin not in self.origins:
            raise RequestError(403, f"a page from {origin} may not use this server; see --allow-origin")
        if self.token and path not in _OPEN_ROUTES:
            offered = list(_offered_tokens(connection))
            if not offered:
                raise RequestError(401, "this server needs its token: send the header Authorization: Bearer TOKEN")
            if not any(hmac.compare_digest(each, self.token.encode()) for each in offered):
                raise RequestError(401, "that is not this server's token")


def parse_origin(url: str) -> str:
    """An address as a browser spells it in `Origin`, which has no path and no default port."""
    with suppress(ValueError):
        parts = urlsplit(url.strip().lower())
        if parts.scheme and parts.hostname and "*" not in parts.netloc and not parts.username:
            is_default = (parts.scheme, parts.port) in (("http", 80), ("https", 443))
            netloc = parts.netloc.rpartition(":")[0] if is_default else parts.netloc
            return f"{parts.scheme}://{netloc.encode('idna').decode()}"
    raise OmniError(f"--allow-origin should name one site with its scheme, as in https://talk.example.org, not {url}")


def is_client_voice(path: Path) -> bool:
    return any(path.match(voice) for voice in _CLIENT_VOICES)


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host.lower() == "localhost"


def _is_address(netloc: str) -> bool:
    with suppress(ValueError):
        name = urlsplit(f"//{netloc}").hostname or ""
        return name == "localhost" or bool(ipaddress.ip_address(name))
    return False


def _offered_tokens(connection: HTTPConnection) -> Iterator[bytes]:
    """From a bearer header, a password (the Demo's worker), or the two places open to a browser's WebSocket."""
    scheme, _, value = connection.headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        yield value.strip().encode("latin-1")
    if scheme.lower() == "basic":
        with suppress(ValueError):
            yield base64.b64decode(value).partition(b":")[2]
    for protocol in connection.scope.get("subprotocols", ()):
        if protocol.startswith(KEY_PROTOCOL):
            yield protocol.removeprefix(KEY_PROTOCOL).encode()
    if token := connection.query_params.get("token"):
        yield token.encode()
        yield token.replace(" ", "+").encode()  # a + that nobody escaped


class Guard:
    """Applies an `Access` to every route, those of routers that are added later included."""

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app = app
        self._access = access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "lifespan":
            try:
                self._access.check(HTTPConnection(scope))
            except RequestError as error:
                return await error_response(error)(scope, receive, send)
        if scope["type"] == "http":
            limit = MAX_CONTROL_BYTES if scope["path"].startswith(_CONTROL_ROUTES) else MAX_MESSAGE_BYTES
            receive = _limited(receive, limit)
        await self._app(scope, receive, send)


def _limited(receive: Receive, limit: int) -> Receive:
    size = 0

    async def counted() -> Message:
        nonlocal size
        message = await receive()
        size += len(message.get("body", b""))
        if size > limit:
            raise RequestError(413, f"the body is over the limit of {limit >> 20} MiB")
        return message

    return counted
