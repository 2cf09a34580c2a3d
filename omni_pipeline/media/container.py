"""Opens a media file by its content, never by its name."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import BinaryIO

import av
import av.container

from omni_pipeline.errors import OmniError
from omni_pipeline.files import LFS_POINTER

# Playlists and the like could make FFmpeg open other files or addresses. No protocol has this name.
_OPTIONS = {"protocol_whitelist": "none"}
_UNKNOWN_LENGTH = 0x7FFF0000  # recorders that write to a pipe put 0, or about 2 or 4 GiB


@contextmanager
def open_media(path: Path, name: object) -> Iterator[av.container.InputContainer]:
    """The open file. Errors call it `name`, and cover the decoding inside the block too."""
    try:
        with path.open("rb") as file:
            check_start(file, name)
            # FFmpeg trusts a file's extension over weak evidence in its content, so it is shown none.
            nameless = SimpleNamespace(read=file.read, seek=file.seek, tell=file.tell)
            try:
                container = av.open(nameless, "r", options=_OPTIONS, metadata_errors="replace")
            except (av.FFmpegError, OSError):
                raise OmniError(f"{name}: not audio or video in a known format, or cut off before its index") from None
            with container:
                yield container
    except av.FFmpegError as error:
        raise OmniError(f"{name}: cannot be decoded: {error.strerror}") from None
    except OSError as error:
        raise OmniError(f"{name}: {error.strerror}") from None


def check_start(file: BinaryIO, name: object) -> None:
    """Name the things that most often stand in a media file's place."""
    start = file.read(256)
    file.seek(0)
    if not start:
        raise OmniError(f"{name}: the file is empty")
    if start.startswith(LFS_POINTER):
        raise OmniError(f"{name}: a Git LFS pointer, not the file itself; run `git lfs pull`")
    if start.lstrip().lower().startswith((b"<!doctype", b"<html", b"<?xml")):
        raise OmniError(f"{name}: a web page (HTML or XML), not media; the download probably failed")


def wav_is_cut_short(path: Path) -> bool:
    """Whether a WAV header promises more samples than follow. FFmpeg passes over that in silence."""
    size = path.stat().st_size
    with path.open("rb") as file:
        start = file.read(12)
        is_wav = start.startswith(b"RIFF") and start.endswith(b"WAVE")
        while is_wav and len(header := file.read(8)) == 8:
            kind, length = struct.unpack("<4sI", header)
            if kind == b"data":
                return bool(size - file.tell() < length < _UNKNOWN_LENGTH)
            file.seek(length + length % 2, 1)
    return False
