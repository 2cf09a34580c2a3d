"""The output folder: which of its files are ours to replace, and one run in it at a time."""

from __future__ import annotations

import fcntl
import hashlib
import json
import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from io import FileIO
from pathlib import Path

from omni_pipeline.errors import OmniError
from omni_pipeline.perf.reading import TIMING_NAME

REPLY_NAME = "reply.wav"
TRANSCRIPT_NAME = "transcript.txt"

_RECEIPT = ".omni_pipeline"  # says which streams we wrote. The report and the trace say so themselves
_RECEIPT_VERSION = 1
_RECEIPT_BYTES = 512  # always, so that it can be rewritten on a full disk
_OUR_NAME = b'"omni_pipeline"'


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OmniError(f"cannot write to {folder}: {error.strerror or error}") from None


class Destination:
    """The places of a run's files, checked before any model loads. It changes no file until `begin`."""

    def __init__(self, folder: Path, report: Path, inputs: Iterable[Path]) -> None:
        self.folder = folder
        self.report = report
        self.trace = folder / "trace.json"
        self._streams = [folder / name for name in (REPLY_NAME, TRANSCRIPT_NAME, TIMING_NAME)]
        for place in {folder, report.parent}:
            with writing(place):
                place.mkdir(parents=True, exist_ok=True)
                tempfile.TemporaryFile(dir=place).close()
        others = [*self._streams, self.trace, folder / _RECEIPT]
        if report.is_dir() or report.resolve() in [path.resolve() for path in others]:
            raise OmniError(f"--out-json {report} is a folder, or another of the output files")
        for path in inputs:
            if any(path.exists() and output.exists() and path.samefile(output) for output in (*others, report)):
                raise OmniError(f"{path} is an input, and would be overwritten: choose another -o")
        with writing(folder):
            self._refuse_others_files()

    @contextmanager
    def begin(self) -> Iterator[dict[str, FileIO]]:
        """Remove the last run's files, and give the three streams by name: empty and unbuffered."""
        with ExitStack() as files:
            handle = os.open(self.folder / _RECEIPT, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
            files.callback(os.close, handle)
            self._lock(handle)
            self._refuse_others_files()  # again: loading may have taken minutes
            for path in (*self._streams, self.report, self.trace):
                path.unlink(missing_ok=True)
            streams = {path.name: files.enter_context(path.open("x+b", buffering=0)) for path in self._streams}
            _sign(handle, {path.name: path.stat().st_ino for path in self._streams})  # all that a killed run leaves
            try:
                yield streams
            finally:
                with suppress(OSError):
                    _sign(handle, {name: _digest(file) for name, file in streams.items()})

    def _lock(self, handle: int) -> None:
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise OmniError(f"another run is writing to {self.folder}: choose another -o") from None
        except OSError:
            pass  # a network file system may have no locks

    def _refuse_others_files(self) -> None:
        signed = {}
        with suppress(OSError, ValueError, TypeError, KeyError):
            signed = dict(json.loads((self.folder / _RECEIPT).read_bytes())["files"])
        for path in (*self._streams, self.report, self.trace):
            if os.path.lexists(path) and not self._is_ours(path, signed.get(path.name)):
                flag = "-o" if path.parent == self.folder else "--out-json"
                raise OmniError(
                    f"{path} is not an earlier run's file, or has been changed since: move it, or choose another {flag}"
                )

    def _is_ours(self, path: Path, signature: object) -> bool:
        """Whether an earlier run wrote this file. An empty one counts too, since nothing is lost with it."""
        if path.is_symlink() or not path.is_file():
            return False
        if not path.stat().st_size:
            return True
        with path.open("rb", buffering=0) as file:
            if path in (self.report, self.trace):
                return _OUR_NAME in file.read(8192)
            return signature in (path.stat().st_ino, _digest(file))


def _digest(file: FileIO) -> str:
    file.seek(0)
    return hashlib.file_digest(file, "sha256").hexdigest()[:32]


def _sign(handle: int, signatures: dict[str, object]) -> None:
    os.pwrite(handle, json.dumps({"version": _RECEIPT_VERSION, "files": signatures}).encode().ljust(_RECEIPT_BYTES), 0)
