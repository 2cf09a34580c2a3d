"""Appending that a full disk cannot tear."""

from __future__ import annotations

import os
from contextlib import suppress
from typing import IO


def append_whole(file: IO[bytes], data: bytes) -> None:
    """Add all of `data` or none of it. That holds for an unbuffered file, since a buffer hides how far it got."""
    end, left = file.seek(0, os.SEEK_END), memoryview(data)
    try:
        while left:
            left = left[file.write(left) :]
    except OSError:
        with suppress(OSError):
            file.truncate(end)
        raise
