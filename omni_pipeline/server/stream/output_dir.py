"""The files from which the judge and Comni take speech and stage times."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from omni_pipeline.events import Speech
from omni_pipeline.files import append_whole, replacing
from omni_pipeline.media.wav import WavWriter
from omni_pipeline.perf.report import Record
from omni_pipeline.server.access import Access
from omni_pipeline.server.errors import RequestError
from omni_pipeline.text import one_line

_FLAG = "tts_wav/generation_done.flag"
_MOST_WAVS = 1000  # of one source: a client takes N // 1000 for the source of wav_N.wav


class OutputDir:
    """The client's output folder. It may be emptied at any time, so each write makes its folders and opens its file."""

    def __init__(self, folder: Path, access: Access, round_index: int | None = None) -> None:
        self._access = access
        self._folder = access.path(folder)
        self._round = "" if round_index is None else f"round_{round_index:03d}/"  # a turn-based reply's subfolder
        self._source = -1  # of the latest WAV
        self._count = 0  # WAVs from that source
        self._last_wav = -1
        self._texts = 0

    def check(self) -> None:
        with self._writing("stage_timing.jsonl", status=400) as path:
            tempfile.TemporaryFile(dir=path.parent).close()

    def round(self, index: int) -> OutputDir:
        """Make a turn-based reply's folder, now and no sooner: Comni reads the highest round that it finds."""
        reply = OutputDir(self._folder, self._access, index)
        with self._writing(reply._round + _FLAG) as path:
            path.unlink(missing_ok=True)
        return reply

    def speech(self, speech: Speech, record: Record) -> None:
        """Write a WAV. Its record goes first, so that a client never sees a WAV without one."""
        source = record["src_cnt"]
        if source != self._source:
            self._source = source
            self._count = 0
        if self._count == _MOST_WAVS and not self._round:
            raise RequestError(500, f"frame {source} made over {_MOST_WAVS} WAVs, which cannot be named")
        self._last_wav = _MOST_WAVS * source + self._count
        self._count += 1
        name = f"wav_{self._last_wav}.wav"
        with self._writing(f"{self._round}tts_wav/{name}") as path, replacing(path) as partial:
            with partial.open("w+b") as file:
                WavWriter(file, speech.rate).append(speech.samples)
            self.timing(record | {"wav": name})

    def flag(self) -> None:
        with self._writing(self._round + _FLAG) as path, replacing(path) as partial:
            partial.write_text(f"{self._last_wav}\n")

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
    def _writing(self, name: str, status: int = 500) -> Iterator[Path]:
        path = self._access.path(self._folder / name)  # a link inside the folder could lead anywhere
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            yield path
        except OSError as error:
            raise RequestError(status, f"cannot write to {self._folder}: {error.strerror or error}") from None
