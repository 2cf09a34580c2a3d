"""What every reader and writer of files shares. Neither a crash nor a full disk may leave half a file."""

from __future__ import annotations

import fcntl
import glob
import os
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

LFS_POINTER = b"version https://git-lfs"  # how a file begins in a clone that was made without Git LFS


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Give a partial file of the caller's own, which takes the place of `path` only if the block completes."""
    partial = path.with_name(f"{path.name}.{secrets.token_hex(4)}.partial")
    with _as_a_writer(path):
        try:
            yield partial
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


@contextmanager
def _as_a_writer(path: Path) -> Iterator[None]:
    """Share a lock on the folder. A writer that finds itself alone removes what killed ones left of `path`."""
    with ExitStack() as stack:
        with suppress(OSError):  # without locks, as on some network file systems, the leftovers stay
            folder = os.open(path.parent, os.O_RDONLY | os.O_DIRECTORY)
            stack.callback(os.close, folder)
            with suppress(OSError):
                fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
                for leftover in path.parent.glob(f"{glob.escape(path.name)}.{'[0-9a-f]' * 8}.partial"):
                    leftover.unlink()
            fcntl.flock(folder, fcntl.LOCK_SH | fcntl.LOCK_NB)  # no waiting: `flock DIR COMMAND` may hold it
        yield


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
