"""JSON documents whose long arrays grow on disk, so that a long run's memory stays flat."""

from __future__ import annotations

import json
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path


class Spool:
    """A JSON array in the making."""

    def __init__(self, folder: Path) -> None:
        self.file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115 - `write_json` closes it
        self._separator = b"\n"

    def add(self, value: object) -> None:
        self.file.write(self._separator + json.dumps(value).encode())
        self._separator = b",\n"


def write_json(path: Path, document: Mapping[str, object]) -> None:
    """Write an object whose values may be spools. A reader sees the whole file or none."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            for index, (key, value) in enumerate(document.items()):
                file.write(f"{',' if index else '{'}\n{json.dumps(key)}: ".encode())
                if isinstance(value, Spool):
                    file.write(b"[")
                    with value.file as rows:
                        rows.seek(0)
                        shutil.copyfileobj(rows, file)
                    file.write(b"\n]")
                else:
                    file.write(json.dumps(value, indent=2).encode())
            file.write(b"\n}\n")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
