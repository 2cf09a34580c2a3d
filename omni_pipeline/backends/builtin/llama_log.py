"""llama.cpp's log, which is the only place where it gives a reason or says where it put things."""

from __future__ import annotations

import ctypes
import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import llama_cpp

_ERROR = 4

_log = logging.getLogger(__name__)


class _ThreadLog(threading.local):
    first_error = ""
    fatal = False
    lines: list[str] | None = None


_seen = _ThreadLog()


@llama_cpp.llama_log_callback  # type: ignore[untyped-decorator]
def _on_log(level: int, text: bytes, _: object) -> None:
    line = text.decode(errors="replace").strip()
    if level == _ERROR:
        _seen.first_error = _seen.first_error or line
        # An abort follows these, so there will be no later chance to show them.
        _seen.fatal = _seen.fatal or line.startswith(("CANN error", "CUDA error"))
    if _seen.lines is not None:
        _seen.lines.append(line)
    if line.strip("."):
        _log.log(logging.ERROR if _seen.fatal else logging.DEBUG, "%s", line)


def listen() -> None:
    llama_cpp.llama_log_set(_on_log, ctypes.c_void_p())
    reason()


def reason() -> str:
    """llama.cpp's first complaint on this thread since the last call."""
    first, _seen.first_error = _seen.first_error, ""
    return first or "it gave no reason"


@contextmanager
def recording() -> Iterator[list[str]]:
    """What it logs on this thread meanwhile."""
    _seen.lines = []
    try:
        yield _seen.lines
    finally:
        _seen.lines = None
