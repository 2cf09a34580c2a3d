"""The files from which the judge and Comni take speech and stage times."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from omni_pipeline.events import Speech
from omni_pipeline.files import append_whole
from omni_pipeline.media.wav import WavWriter
from omni_pipeline.perf.report import Record
from omni_pipeline.server.access import Access
from omni_pipeline.server.errors import RequestError
from omni_pipeline.text import one_line

_FLAG = "tts_wav/generation_done.flag"
_MOST_WAVS = 1000  # of one source: a client takes N // 1000 for the source of wav_N.wav


class OutputDir:
    """Clients empty the folder whenever they like, so every write makes its own folders and opens its own file."""

    def __init__(self, folder: Path, access: Access, round_index: int | None = None) -> None:
        """With `round_index`, it takes that turn-based reply."""
        self._access, self._folder = access, access.path(folder)
        self._round = "" if round_index is None else f"round_{round_index:03d}/"
        self._source, self._count, self._last_wav, self._texts = -1, 0, -1, 0

    def check(self) -> None:
        with self._writing("stage_timing.jsonl", status=400) as path:
            tempfile.TemporaryFile(dir=path.parent).close()

    def round(self, index: int) -> OutputDir:
        """Comni reads the highest round that it finds, so the folder is made now and no sooner."""
        reply = OutputDir(self._folder, self._access, index)
        with self._writing(reply._round + _FLAG) as path:
            path.unlink(missing_ok=True)
        return reply

    def speech(self, speech: Speech, record: Record) -> None:
        """The record goes first, so that a client never sees a WAV without one."""
        source = record["src_cnt"]
        if source != self._source:
            self._source, self._count = source, 0
        if self._count == _MOST_WAVS and not self._round:
            raise RequestError(500, f"frame {source} made over {_MOST_WAVS} WAVs, which cannot be named")
        self._last_wav = _MOST_WAVS * source + self._count
        self._count += 1
        name = f"wav_{self._last_wav}.wav"
        with self._replacing(f"{self._round}tts_wav/{name}") as path:
            with path.open("w+b") as file:
                WavWriter(file, speech.rate).append(speech.samples)
            self.timing(record | {"wav": name})

    def flag(self) -> None:
        with self._replacing(self._round + _FLAG) as path:
            path.write_text(f"{self._last_wav}\n")

    def timing(self, record: Record) -> None:
        self._append("stage_timing.jsonl", json.dumps(record))

    def text(self, text: str) -> None:
        chunk = f"chunk_{self._texts}/" if self._round else ""
        self._texts += 1
        self._append(f"{self._round}llm_debug/{chunk}llm_text.txt", one_line(text))

    def _append(self, name: str, line: str) -> None:
        with self._writing(name) as path, path.open("ab", 0) as file:
            append_whole(file, f"{line}\n".encode())

    @contextmanager
    def _replacing(self, name: str) -> Iterator[Path]:
        """The file appears whole. Until then its name matches nothing that a client looks for."""
        final = Path(name)
        with self._writing(str(final.with_name(f".{final.name}.part"))) as path:
            try:
                yield path
                path.replace(path.with_name(final.name))
            finally:
                path.unlink(missing_ok=True)

    @contextmanager
    def _writing(self, name: str, status: int = 500) -> Iterator[Path]:
        path = self._access.path(self._folder / name)  # a link inside the folder could lead anywhere
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            yield path
        except OSError as error:
            raise RequestError(status, f"cannot write to {self._folder}: {error.strerror or error}") from None
