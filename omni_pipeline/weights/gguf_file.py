"""A checked reader for GGUF files.

`gguf.GGUFReader` takes seconds over the tokenizer arrays of the LLM and TTS files, and reports a
damaged file as a numpy error. This one steps over long string arrays and names what is wrong.
"""

from __future__ import annotations

import math
import mmap
import os
import struct
import weakref
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from omni_pipeline.files import LFS_POINTER
from omni_pipeline.weights.model_file import ModelFile

_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True)
class TensorInfo:
    shape: tuple[int, ...]  # numpy order
    kind: gguf.GGMLQuantizationType
    offset: int  # from the start of the data section

    @property
    def type_name(self) -> str:
        return self.kind.name

    @property
    def row_bytes(self) -> int:
        block, size = gguf.GGML_QUANT_SIZES[self.kind]
        return self.shape[-1] // block * size

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape[:-1]) * self.row_bytes


@dataclass(frozen=True)
class _Strings:
    """Where an array of strings lies, unread."""

    offset: int
    count: int


@dataclass
class _Cursor:
    """Reads a header's values in turn. Past the end it raises `struct.error`."""

    data: mmap.mmap | bytes
    offset: int

    def take(self, size: int) -> bytes:
        if self.offset + size > len(self.data):
            raise struct.error
        self.offset += size
        return self.data[self.offset - size : self.offset]

    def number(self, code: str) -> Any:
        return struct.unpack("<" + code, self.take(struct.calcsize(code)))[0]

    def string(self) -> str:
        return self.take(self.number("Q")).decode(errors="replace")

    def value(self, kind: int) -> Any:
        if kind == _STRING:
            return self.string()
        if kind != _ARRAY:
            return self.number(_SCALARS[kind])
        item_kind = self.number("I")
        count = self.number("Q")
        if item_kind != _STRING:
            code = _SCALARS[item_kind]
            return np.frombuffer(self.take(count * struct.calcsize(code)), "<" + code)
        strings = _Strings(self.offset, count)
        for _ in range(count):
            self.offset += _LENGTH.size + _LENGTH.unpack_from(self.data, self.offset)[0]
        return strings


class GgufFile(ModelFile):
    """Metadata and tensors by name. Tensors are read on demand and not kept, so they cost no lasting memory.

    The file stays open, so it may be deleted or replaced meanwhile. Any number of threads may read at once.
    """

    def __init__(self, path: Path, source: Path | None = None) -> None:
        super().__init__(path, source)
        self.tensors: dict[str, TensorInfo] = {}
        try:
            self._handle = os.open(path, os.O_RDONLY)
            weakref.finalize(self, os.close, self._handle).atexit = False  # a stage may still be reading at exit
            self._check_start(os.pread(self._handle, len(LFS_POINTER), 0))
            with mmap.mmap(self._handle, 0, access=mmap.ACCESS_READ) as data:
                self._data_start = self._parse(_Cursor(data, 4))
                size = len(data)
        except OSError as error:
            raise self.error(str(error.strerror)) from None
        except (struct.error, OverflowError):
            raise self.error("truncated or damaged: it ends inside its header; download it again") from None
        except (KeyError, ValueError, ZeroDivisionError):
            raise self.error("damaged: its header is not valid GGUF; download it again") from None
        needed = max((self._data_start + info.offset + info.nbytes for info in self.tensors.values()), default=0)
        if size < needed:
            raise self.error(f"truncated: {size:,} of {needed:,} bytes; download it again")

    @property
    def nbytes(self) -> int:
        return os.fstat(self._handle).st_size

    def key(self, name: str) -> Any:
        if name not in self.meta:
            raise self.error(f"not the expected model: it lacks the key {name}")
        value = self.meta[name]
        if not isinstance(value, _Strings):
            return value
        cursor = _Cursor(os.pread(self._handle, self._data_start, 0), value.offset)
        return [cursor.string() for _ in range(value.count)]

    def floats(self, name: str, *shape: int) -> NDArray[np.float32]:
        sizes = self.expect(name, *shape) if shape else self.shape(name)
        return _to_float(self.raw(name), self.tensors[name].kind).reshape(sizes)

    def raw(self, name: str) -> NDArray[np.uint8]:
        """A tensor's bytes, with its rows along the last axis."""
        shape = self.shape(name)
        info = self.tensors[name]
        data = np.empty(info.nbytes, np.uint8)
        self._fill(data, info.offset)
        return data.reshape(*shape[:-1], info.row_bytes)

    def raw_rows(self, name: str, first: int, end: int) -> NDArray[np.uint8]:
        """The bytes of a range of a matrix's rows."""
        info = self.tensors[name]
        data = np.empty((end - first) * info.row_bytes, np.uint8)
        self._fill(data, info.offset + first * info.row_bytes)
        return data.reshape(-1, info.row_bytes)

    def rows(self, name: str, indexes: Sequence[int]) -> NDArray[np.float32]:
        count, width = self.expect(name, -1, -1)
        info = self.tensors[name]
        data = np.empty((len(indexes), info.row_bytes), np.uint8)
        for row, index in zip(data, indexes, strict=True):
            if not 0 <= index < count:
                raise self.error(f"{name} has no row {index}")
            self._fill(row, info.offset + int(index) * info.row_bytes)
        return _to_float(data, info.kind) if len(indexes) else np.empty((0, width), np.float32)

    def _fill(self, data: NDArray[np.uint8], offset: int) -> None:
        """Read into `data` from `offset` of the data section. One call gives 2 GiB at most."""
        done = 0
        while done < len(data):
            count = os.preadv(self._handle, [data[done:].data], self._data_start + offset + done)
            if not count:
                raise self.error("it was cut short while in use")
            done += count

    def _check_start(self, start: bytes) -> None:
        if start == LFS_POINTER:
            raise self.error("a Git LFS pointer, not the model itself; run `git lfs pull` or `omni-pipeline download`")
        if not start.startswith(b"GGUF"):
            raise self.error("not a GGUF file" if start else "the file is empty")

    def _parse(self, cursor: _Cursor) -> int:
        version, tensors, keys = struct.unpack("<IQQ", cursor.take(20))
        if version not in (2, 3):
            raise self.error(f"GGUF version {version} is not supported")
        for _ in range(keys):
            name = cursor.string()
            self.meta[name] = cursor.value(cursor.number("I"))
        for _ in range(tensors):
            name = cursor.string()
            shape = tuple(reversed([cursor.number("Q") for _ in range(cursor.number("I"))])) or (1,)
            kind = gguf.GGMLQuantizationType(cursor.number("I"))
            self.tensors[name] = TensorInfo(shape, kind, offset=cursor.number("Q"))
        alignment = int(self.meta.get("general.alignment", 32))
        return math.ceil(cursor.offset / alignment) * alignment


def write_gguf(writer: gguf.GGUFWriter) -> None:
    """Write out the keys and tensors that have been added to `writer`."""
    with closing(writer):
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()


def _to_float(data: NDArray[np.uint8], kind: gguf.GGMLQuantizationType) -> NDArray[np.float32]:
    return np.asarray(gguf.dequantize(data, kind), np.float32)
