"""The bytes of an input: a file, or a pipe that is read as it fills."""

from __future__ import annotations

import hashlib
import io
import os
import stat
import sys
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from omni_pipeline.errors import OmniError
from omni_pipeline.files import LFS_POINTER

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

STANDARD_INPUT = Path("-")
MOST_COPIED_BYTES = 1 << 30  # of a pipe that has to be read whole
_MOST_KEPT_BYTES = 64 << 20  # of a pipe's start, which is read once to learn the format and once to play it
_BLOCK = 1 << 16


class Source:
    """A path that can be read from its start more than once. Errors call it `name`."""

    def __init__(self, path: Path | str, name: object = None) -> None:
        self.name = name or path
        self._path = Path(path)
        self._pipe: _Pipe | None = None
        with self._named_errors():
            if self._path == STANDARD_INPUT:
                self.name = name or "standard input"
                self._pipe = _Pipe(os.dup(sys.stdin.fileno()))
            elif stat.S_IFMT(self._path.stat().st_mode) in (stat.S_IFIFO, stat.S_IFCHR):
                self._pipe = _Pipe(os.open(self._path, os.O_RDONLY))
        self._check_start()

    @property
    def is_pipe(self) -> bool:
        return self._pipe is not None

    @contextmanager
    def open(self) -> Iterator[io.BufferedReader[io.RawIOBase]]:
        with self._named_errors():
            raw: io.RawIOBase = _Replay(self._pipe) if self._pipe else io.FileIO(self._path)
            with io.BufferedReader(raw) as file:
                yield file

    def start(self, size: int) -> bytes:
        with self.open() as file:
            return file.read(size)

    def make_seekable(self) -> None:
        """Wait for a pipe's end, and go on with a temporary copy of it."""
        if self._pipe is None:
            return
        with self.open() as pipe, tempfile.TemporaryFile() as copy:
            while block := pipe.read(_BLOCK):
                if copy.tell() + len(block) > MOST_COPIED_BYTES:
                    limit = f"{MOST_COPIED_BYTES >> 20} MiB"
                    raise self.error(f"it cannot be streamed, and is over the limit of {limit} for a pipe; use a file")
                copy.write(block)
            handle = os.dup(copy.fileno())
        weakref.finalize(self, os.close, handle)
        self._path = Path(f"/proc/self/fd/{handle}")  # the copy has no name, so that a killed run leaves nothing
        self._pipe = None

    def sha256(self) -> hashlib._Hash:
        """Of the whole file, or of what a pipe has delivered so far."""
        if self._pipe:
            return self._pipe.digest.copy()
        with self.open() as file:
            return hashlib.file_digest(file, "sha256")

    def error(self, problem: str) -> OmniError:
        return OmniError(f"{self.name}: {problem}")

    @contextmanager
    def _named_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise self.error(error.strerror or str(error)) from None

    def _check_start(self) -> None:
        """Name the things that most often stand in a media file's place."""
        start = self.start(256)
        if not start:
            raise self.error("the file is empty")
        if start.startswith(LFS_POINTER):
            raise self.error("a Git LFS pointer, not the file itself; run `git lfs pull`")
        if start.lstrip().lower().startswith((b"<!doctype", b"<html", b"<?xml")):
            raise self.error("a web page (HTML or XML), not media; the download probably failed")


class _Pipe:
    """An open pipe that remembers its start."""

    def __init__(self, handle: int) -> None:
        self._handle = handle
        weakref.finalize(self, os.close, handle)
        self._kept = bytearray()
        self._delivered = 0
        self.digest = hashlib.sha256()

    def read(self, offset: int, size: int) -> bytes:
        """Up to `size` bytes. It waits only if none has come."""
        if offset < len(self._kept):
            return bytes(self._kept[offset : offset + size])
        if offset < self._delivered:
            raise OSError(f"a pipe of over {_MOST_KEPT_BYTES >> 20} MiB can be read only once")
        data = os.read(self._handle, size)
        self._delivered += len(data)
        self.digest.update(data)
        if self._delivered <= _MOST_KEPT_BYTES:
            self._kept += data
        else:
            self._kept.clear()
        return data


class _Replay(io.RawIOBase):
    """One reading of a pipe, from its start."""

    def __init__(self, pipe: _Pipe) -> None:
        self._pipe = pipe
        self._offset = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: WriteableBuffer) -> int:
        room = memoryview(buffer)
        data = self._pipe.read(self._offset, len(room))
        room[: len(data)] = data
        self._offset += len(data)
        return len(data)
