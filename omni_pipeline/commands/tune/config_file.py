"""The config that `tune` writes."""

from __future__ import annotations

import itertools
import tempfile
from pathlib import Path

from omni_pipeline import OmniError, Settings
from omni_pipeline.commands.tune.search import Search, spelled
from omni_pipeline.commands.tune.trial import as_toml
from omni_pipeline.files import replacing

_MARK = "# Written by omni-pipeline tune"


class ConfigFile:
    """It overwrites only what it wrote itself. An earlier config may have been edited, so that is renamed."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._written = b""
        if path.exists() and not (path.is_file() and path.read_bytes().startswith(_MARK.encode())):
            raise OmniError(f"{path} was not written by tune, and would be overwritten: choose another -o")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=path.parent).close()
        except OSError as error:
            raise OmniError(f"cannot write {path}: {error.strerror}") from None

    def write(self, settings: Settings, search: Search) -> None:
        host = search.trial.analysis.report.part("host")
        header = f"{_MARK} on {host['cpus']} CPUs of {host['processor']}.\n"
        header += f"# Changed: {spelled(search.best) or 'nothing'}\n"
        content = (header + as_toml(settings.changed(search.best))).encode()
        with replacing(self._path) as partial:
            partial.write_bytes(content)
            if self._path.exists() and self._path.read_bytes() != self._written:
                self._move_aside()
        self._written = content

    def _move_aside(self) -> None:
        names = (self._path.with_stem(f"{self._path.stem}.{number}") for number in itertools.count(1))
        kept = self._path.rename(next(name for name in names if not name.exists()))
        print(f"the earlier {self._path} moved to {kept}", flush=True)
