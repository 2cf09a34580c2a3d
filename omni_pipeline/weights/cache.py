"""Files derived from a model. They live in the user's cache, since model folders may be read-only."""

from __future__ import annotations

import hashlib
import logging
import os
import zlib
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from omni_pipeline.errors import OmniError
from omni_pipeline.files import replacing

_BLOCK = 1 << 22
_SAMPLES = 64
_QUIET_WAIT_S = 2

_log = logging.getLogger(__name__)


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "omni_pipeline"


def derived(source: Path, name: str, version: int, write: Callable[[Path], None]) -> Path:
    """The file `name` that `write` makes from `source`. It is made again if either has changed."""
    folder = cache_folder() / hashlib.sha256(os.fsencode(source.resolve())).hexdigest()[:16]
    path = folder / f"v{version}-{name}"
    seal = _Seal(path, _fingerprint(source))
    if seal.holds():
        return path
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with exclusively(Path(f"{path}.lock"), path):
            if not seal.holds():
                with replacing(path) as partial:
                    write(partial)
                seal.write()
    except OSError as error:
        cause = error.strerror or f"the disk may be full ({error})"  # numpy gives only the count that it wrote
        raise OmniError(f"cannot write {path}: {cause}; XDG_CACHE_HOME moves the cache") from None
    return path


def exclusively(lock_file: Path, target: Path) -> AbstractContextManager[object]:
    """Take the turn to write `target`, for a `with` block. A process that dies gives its turn up."""
    lock = FileLock(lock_file)
    try:
        return lock.acquire(_QUIET_WAIT_S)
    except Timeout:
        _log.info("waiting for another process before writing %s", target)
        return lock.acquire()


class _Seal:
    """Says that a derived file is whole, and was made from the source whose fingerprint is `origin`.

    The `.seal` file holds a checksum of every byte. The `.stamp` file spares reading them all again, for as long as
    the file system shows that nothing has touched the file.
    """

    def __init__(self, path: Path, origin: str) -> None:
        self._path = path
        self._origin = origin
        self._seal = Path(f"{path}.seal")
        self._stamp = Path(f"{path}.stamp")

    def holds(self) -> bool:
        try:
            state = self._state()
            with suppress(FileNotFoundError):
                if self._stamp.read_bytes() == state:
                    return True
            if self._seal.read_bytes() != self._contents():
                return False
        except OSError:
            return False
        with suppress(OSError):  # a read-only cache still serves
            self._stamp.write_bytes(state)
        return True

    def write(self) -> None:
        self._seal.write_bytes(self._contents())
        self._stamp.write_bytes(self._state())

    def _contents(self) -> bytes:
        return f"{self._origin} {_checksum(self._path)}".encode()

    def _state(self) -> bytes:
        changed = self._path.stat().st_ctime_ns  # no program can set this date back
        return f"v1 {self._origin} {_fingerprint(self._path)} {changed}".encode()


def _fingerprint(source: Path) -> str:
    """Size, date and a spread of samples: hashing gigabytes would slow every start."""
    stat = source.stat()
    digest = hashlib.sha256(f"{stat.st_size} {stat.st_mtime_ns}".encode())
    with source.open("rb") as file:
        for sample in range(_SAMPLES):
            file.seek(stat.st_size * sample // _SAMPLES)
            digest.update(file.read(4096))
    return digest.hexdigest()


def _checksum(path: Path) -> int:
    value = 0
    with path.open("rb") as file:
        while block := file.read(_BLOCK):
            value = zlib.crc32(block, value)
    return value
