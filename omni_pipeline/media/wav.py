"""A mono 16-bit WAV file that is valid after every write, and can be cut back."""

from __future__ import annotations

import hashlib
import struct
from typing import BinaryIO

import numpy as np

from omni_pipeline.events import Floats
from omni_pipeline.files import append_whole

_HEADER = struct.Struct("<4sI4s4sIHHIIHH4sI")
_MOST_BYTES = 0xFFFFFFFF - _HEADER.size  # past this, about a day, readers take the file's own length


class WavWriter:
    def __init__(self, file: BinaryIO, rate: int) -> None:
        self._file = file
        self._rate = rate
        self.cut(0)

    def append(self, samples: Floats) -> None:
        append_whole(self._file, (np.clip(samples, -1, 1) * 32767).astype("<i2").tobytes())
        self.cut(self.length + len(samples))

    def cut(self, length: int) -> None:
        self.length: int = length
        size = min(2 * length, _MOST_BYTES)
        form = (1, 1, self._rate, 2 * self._rate, 2, 16)  # PCM, mono, samples and bytes a second, bytes and bits each
        self._file.seek(0)
        self._file.write(_HEADER.pack(b"RIFF", size + 36, b"WAVE", b"fmt ", 16, *form, b"data", size))
        self._file.truncate(_HEADER.size + 2 * length)

    def sha256(self) -> str:
        """The digest of the samples, without the header."""
        digest = hashlib.sha256()
        self._file.seek(_HEADER.size)
        while block := self._file.read(1 << 20):
            digest.update(block)
        return digest.hexdigest()
