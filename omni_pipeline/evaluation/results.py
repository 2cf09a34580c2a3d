"""A run's folder: a row for each item, and the summary. A run that was stopped goes on from them."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock

from omni_pipeline import OmniError
from omni_pipeline.evaluation.items import Item, Row
from omni_pipeline.files import append_whole, replacing

FORMAT, VERSION = "omni_pipeline.evaluation", 1
ROWS, SUMMARY, SPEECH = "items.jsonl", "summary.json", "speech"
# These decide how quickly a result comes, so a run may go on with others.
_PACE = ("conversations", "threads", "queue", "cpus", "numa_node", "event_queue", "stall_timeout", "media_cache_mb")
_SCORERS_FIELDS = ("scorer", "transcript", "wer", "similarity")

Summary = dict[str, Any]


class Results:
    """What a folder holds, which may be nothing yet. Of several rows for one item, the last counts."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.summary = _read_summary(folder / SUMMARY) if (folder / SUMMARY).exists() else {}
        self._rows = {row["id"]: row for row in _read_rows(folder / ROWS)}
        self._order: list[str] = []
        if self._rows and not self.summary:
            raise OmniError(f"{folder} has {ROWS} but no {SUMMARY}, so nothing says how it was made")

    def row(self, item: Item) -> Row | None:
        """Without what another scorer made of it."""
        row = self._rows.get(item.id)
        if row is None or row["digest"] != item.digest():
            return None
        if row.get("scorer") in (None, self.summary.get("scorer")):
            return row
        return {name: value for name, value in row.items() if name not in _SCORERS_FIELDS}

    def begin(self, heading: Summary, order: Sequence[Item]) -> None:
        """Say how the run is made, before it adds any row. `order` is that of the data set."""
        self._require_same(heading["suite"], heading["settings"])
        self._order = [item.id for item in order]
        self.summary = {"format": FORMAT, "version": VERSION, **heading, "engine": self.summary.get("engine")}
        self.save({})

    def add(self, row: Row) -> None:
        with (self.folder / ROWS).open("ab", buffering=0) as file:
            append_whole(file, _line(row))
        self._rows[row["id"]] = row

    def save(self, more: Summary) -> None:
        """Add to the summary and write it, and write the rows anew: one for each item, in order."""
        self.summary |= more
        with replacing(self.folder / SUMMARY) as partial:
            partial.write_bytes(_line(self.summary, indent=2))
        ids = dict.fromkeys([*self._order, *self._rows])
        with replacing(self.folder / ROWS) as partial:
            partial.write_bytes(b"".join(_line(self._rows[name]) for name in ids if name in self._rows))

    def _require_same(self, suite: str, settings: Mapping[str, object]) -> None:
        """Rows that were made in two ways would give a score that belongs to neither."""
        if not any("fault" not in row for row in self._rows.values()):
            return
        advice = "name another folder with -o, or delete this one"
        if self.summary["suite"] != suite:
            raise OmniError(f"{self.folder} holds a run of {self.summary['suite']}: {advice}")
        if changes := changed_settings(self.summary["settings"], settings):
            raise OmniError(f"{self.folder} holds a run with other settings ({'; '.join(changes)}): {advice}")


@contextmanager
def open_results(folder: Path) -> Iterator[Results]:
    """The folder, for this process alone."""
    if folder.is_file():
        raise OmniError(f"{folder} is a file: name a folder with -o")
    folder.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder / ".lock")
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise OmniError(f"another run is writing to {folder}: name another folder with -o") from None
    try:
        yield Results(folder)
    finally:
        lock.release()


def read_earlier(path: Path, suite: str) -> Results:
    """From a run's folder, or from either of its two files."""
    earlier = Results(path.parent if path.is_file() else path)
    if not earlier.summary:
        raise OmniError(f"{path}: not the folder of an earlier run, which has {SUMMARY}")
    if earlier.summary["suite"] != suite:
        raise OmniError(f"{path} is a run of {earlier.summary['suite']}, not of {suite}")
    return earlier


def changed_settings(before: Mapping[str, object], now: Mapping[str, object]) -> list[str]:
    """Those that may change a result. One that only a later release has is not among them."""
    names = [name for name in now if name in before and name.rpartition(".")[2] not in _PACE]
    return [f"{name} {_shown(before[name])} -> {_shown(now[name])}" for name in names if before[name] != now[name]]


def _shown(value: object) -> str:
    return "unset" if value is None else str(value)


def _line(value: Mapping[str, Any], indent: int | None = None) -> bytes:
    return (json.dumps(value, ensure_ascii=False, indent=indent) + "\n").encode(errors="backslashreplace")


def _read_summary(path: Path) -> Summary:
    try:
        summary = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise OmniError(f"{path}: not valid JSON: {error}") from None
    if not isinstance(summary, dict) or summary.get("format") != FORMAT:
        raise OmniError(f"{path}: not the summary of an `omni-pipeline evaluate` run")
    version = summary.get("version")
    if not isinstance(version, int) or version > VERSION:
        raise OmniError(f"{path}: version {version} needs a newer omni_pipeline (this reads {VERSION})")
    if "suite" not in summary or not isinstance(summary.get("settings"), dict):
        raise OmniError(f"{path}: damaged: it lacks its suite or its settings")
    return summary


def _read_rows(path: Path) -> Iterator[Row]:
    """A line that a crash has torn is passed over, so its item is simply run again."""
    if not path.exists():
        return
    for line in path.read_bytes().splitlines():
        with suppress(ValueError, RecursionError):
            row = json.loads(line)
            if isinstance(row, dict) and isinstance(row.get("id"), str) and "digest" in row:
                yield row
