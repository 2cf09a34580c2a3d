"""The output folder: one run in it at a time, and no file in it is ever overwritten."""

from __future__ import annotations

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from io import FileIO
from pathlib import Path

from omni_pipeline.errors import OmniError
from omni_pipeline.perf.reading import TIMING_NAME

REPLY_NAME = "reply.wav"
TRANSCRIPT_NAME = "transcript.txt"

_MARK_NAME = ".omni_pipeline"  # marks an output folder, and is locked while a run uses it
_EARLIER_NAME = "earlier"
_REPORT_KEY = b'"omni_pipeline"'


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OmniError(f"cannot write to {folder}: {error.strerror or error}") from None


class Destination:
    """The places of a run's files. They are checked before any model loads, and no file moves until `begin`."""

    def __init__(self, folder: Path, report: Path, inputs: Iterable[Path]) -> None:
        self.folder = folder
        self.report = report
        self.trace = folder / "trace.json"
        self.earlier: list[Path] = []  # the folders to which this run moved what was in its way
        self._streams = [folder / name for name in (REPLY_NAME, TRANSCRIPT_NAME, TIMING_NAME)]
        self._mark = folder / _MARK_NAME
        for place in {folder, report.parent}:
            with writing(place):
                place.mkdir(parents=True, exist_ok=True)
                tempfile.TemporaryFile(dir=place).close()
        others = [*self._streams, self.trace, self._mark]
        if report.is_dir() or report.resolve() in [path.resolve() for path in others]:
            raise OmniError(f"--out-json {report} is a folder, or another of the output files")
        for path in inputs:
            if any(path.exists() and output.exists() and path.samefile(output) for output in (*others, report)):
                raise OmniError(f"{path} is an input, and would be overwritten: choose another -o")
        for path in (*self._streams, self.trace, report):
            if os.path.lexists(path) and not self._may_move(path):
                flag = "-o" if path.parent == folder else "--out-json"
                raise OmniError(f"{path} is not an earlier run's file: move it, or choose another {flag}")

    @contextmanager
    def reserved(self) -> Iterator[None]:
        """Keep other runs out of the folder."""
        with writing(self.folder):
            handle = os.open(self._mark, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        with os.fdopen(handle, "rb") as mark:
            try:
                fcntl.flock(mark, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise OmniError(f"another run is writing to {self.folder}: choose another -o") from None
            except OSError:
                pass  # a network file system may have no locks
            yield

    @contextmanager
    def begin(self) -> Iterator[dict[str, FileIO]]:
        """Move the last run's files away, and give the three streams by name: empty and unbuffered."""
        self.make_way(*self._streams, self.trace, self.report)
        with ExitStack() as files:
            yield {path.name: files.enter_context(path.open("x+b", buffering=0)) for path in self._streams}

    def make_way(self, *paths: Path) -> None:
        """Move those of the files that exist to a new folder, `earlier/N`."""
        present = [path for path in paths if os.path.lexists(path)]
        if not present:
            return
        parent = self.folder / _EARLIER_NAME
        parent.mkdir(exist_ok=True)
        numbers = [int(each.name) for each in parent.iterdir() if each.name.isdecimal()]
        kept = parent / str(max(numbers, default=0) + 1)
        kept.mkdir()
        self.earlier.append(kept)
        for path in present:
            shutil.move(path, kept)

    def _may_move(self, path: Path) -> bool:
        """Whether it is a plain file that is empty, lies in an output folder, or is a report of ours."""
        if path.is_symlink() or not path.is_file():
            return False
        if not path.stat().st_size or (self._mark.exists() and path.parent.samefile(self.folder)):
            return True
        with path.open("rb") as file:
            return path == self.report and _REPORT_KEY in file.read(8192)
