"""Opens a media file by its content, never by its name, and says which of its streams count."""

from __future__ import annotations

import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace

import av
import av.stream
from av.container import InputContainer

from omni_pipeline.media.framing import MAX_PIXELS
from omni_pipeline.media.source import Source

MOST_TRACKS = 32
BARE_FORMATS = ("mp3", "aac", "ac3", "eac3", "amr")  # blocks of sound in a row: FFmpeg makes up their timestamps
DECODER_PIXELS = str(MAX_PIXELS * 17 // 16)  # a decoder counts the padding of its rows too
_OPTIONS = {
    # Playlists and the like could make FFmpeg open other files or addresses. No protocol has this name.
    "protocol_whitelist": "none",
    "max_pixels": DECODER_PIXELS,  # opening a file decodes its first picture
}
_STILL = "a still picture; give it with --image, beside a recording"
_STILL_BRANDS = (b"ftypheic", b"ftypheix", b"ftypmif1", b"ftypavif")
_STILL_FORMATS = ("image2", "_pipe")  # how FFmpeg's readers of single pictures are named
_MP4_HEADER_BYTES = 16384
_UNKNOWN_LENGTH = 0x7FFF0000  # recorders that write to a pipe put 0, or about 2 or 4 GiB


@contextmanager
def open_media(source: Source) -> Iterator[InputContainer]:
    """The open file. Errors name it, and cover the decoding inside the block too."""
    if source.start(12).endswith(_STILL_BRANDS):
        raise source.error(_STILL)
    if source.is_pipe and _has_index(source):
        source.make_seekable()
    with source.open() as file:
        # FFmpeg trusts a file's extension over weak evidence in its content, so it is shown none.
        nameless = SimpleNamespace(read=file.read1)
        if file.seekable():
            nameless = SimpleNamespace(read=file.read, seek=file.seek, tell=file.tell)
        try:
            container = av.open(nameless, "r", options=_OPTIONS, metadata_errors="replace")
        except (av.FFmpegError, OSError):
            raise source.error("not audio or video in a known format, or cut off before its index") from None
        try:
            with container:
                if _is_still(container):
                    raise source.error(_STILL)
                if len(container.streams.audio) > MOST_TRACKS:
                    raise source.error(f"over the limit of {MOST_TRACKS} audio tracks")
                yield container
        except av.FFmpegError as error:
            raise source.error(f"cannot be decoded: {error.strerror}") from None


def sound_streams(container: InputContainer) -> list[av.AudioStream]:
    """Every audio track for which FFmpeg has a decoder."""
    return [stream for stream in container.streams.audio if stream.codec_context is not None]


def video_stream(container: InputContainer) -> av.VideoStream | None:
    """The first video stream, if any. An audio file's cover art is not one."""
    streams = container.streams.video
    return next((each for each in streams if not each.disposition & av.stream.Disposition.attached_pic), None)


def used_streams(container: InputContainer) -> list[av.stream.Stream]:
    video = video_stream(container)
    return [*sound_streams(container), video] if video else [*sound_streams(container)]


def wav_is_cut_short(source: Source) -> bool:
    """Whether a WAV header promises more samples than follow. FFmpeg passes over that in silence."""
    if source.is_pipe:
        return False
    with source.open() as file:
        size = os.fstat(file.fileno()).st_size
        start = file.read(12)
        is_wav = start.startswith(b"RIFF") and start.endswith(b"WAVE")
        while is_wav and len(header := file.read(8)) == 8:
            kind, length = struct.unpack("<4sI", header)
            if kind == b"data":
                return bool(size - file.tell() < length < _UNKNOWN_LENGTH)
            file.seek(length + length % 2, 1)
    return False


def _has_index(source: Source) -> bool:
    """MP4 and CAF are read through an index, often at their end. A live MP4 has none, and says so with `mvex`."""
    start = source.start(8)
    if start.endswith(b"ftyp"):
        return b"mvex" not in source.start(_MP4_HEADER_BYTES)
    return start.startswith(b"caff")


def _is_still(container: InputContainer) -> bool:
    if container.format.name == "gif":
        return container.streams[0].frames == 1
    return container.format.name.endswith(_STILL_FORMATS)
