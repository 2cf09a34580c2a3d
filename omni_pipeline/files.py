"""What every reader and writer of files shares. Neither a crash nor a full disk may leave half a file."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

LFS_POINTER = b"version https://git-lfs"  # how a file begins in a clone that was made without Git LFS


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Give a partial file to write, which takes the place of `path` only if the block completes."""
    partial = path.with_name(f"{path.name}.partial")
    partial.unlink(missing_ok=True)  # a killed run's child may still be writing to it
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def append_whole(file: IO[bytes], data: bytes) -> None:
    """Add all of `data` or none of it. That holds for an unbuffered file, since a buffer hides how far it got."""
    end = file.seek(0, os.SEEK_END)
    left = memoryview(data)
    try:
        while left:
            left = left[file.write(left) :]
    except OSError:
        with suppress(OSError):
            file.truncate(end)
        raise
