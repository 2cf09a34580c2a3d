"""JSON documents whose long arrays grow on disk, so that a long run's memory stays flat."""

from __future__ import annotations

import json
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

from omni_pipeline.files import append_whole, replacing

_HELD_BYTES = 8192


class Spool:
    """A JSON array in the making. It stays whole when the disk fills up."""

    def __init__(self, folder: Path) -> None:
        self._file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115 - see `close`
        self._held = bytearray()
        self._separator = b"\n"

    def add(self, value: object) -> None:
        self._held += self._separator + json.dumps(value).encode()
        self._separator = b",\n"

    def spill(self) -> None:
        """Move the rows from memory to disk, if there are enough to be worth it."""
        if len(self._held) >= _HELD_BYTES:
            append_whole(self._file, bytes(self._held))
            self._held.clear()

    def copy_to(self, file: BinaryIO) -> None:
        file.write(b"[")
        self._file.seek(0)
        shutil.copyfileobj(self._file, file)
        file.write(self._held + b"\n]")

    def close(self) -> None:
        self._file.close()


def write_json(path: Path, document: Mapping[str, object]) -> None:
    """Write an object whose values may be spools. A reader sees the whole file or none."""
    with replacing(path) as partial, partial.open("wb") as file:
        for index, (key, value) in enumerate(document.items()):
            file.write(f"{',' if index else '{'}\n{json.dumps(key)}: ".encode())
            if isinstance(value, Spool):
                value.copy_to(file)
            else:
                file.write(json.dumps(value, indent=2).encode())
        file.write(b"\n}\n")
