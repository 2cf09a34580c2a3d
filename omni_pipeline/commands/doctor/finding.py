"""What a check says."""

from __future__ import annotations

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    level: Literal["ok", "warning", "error"]  # an error would stop a run
    check: str
    detail: str
    mend: str | None = None


def ok(check: str, detail: str) -> Finding:
    return Finding("ok", check, detail)


def warning(check: str, detail: str, mend: str) -> Finding:
    return Finding("warning", check, detail, mend)


def error(check: str, detail: str, mend: str) -> Finding:
    return Finding("error", check, detail, mend)
