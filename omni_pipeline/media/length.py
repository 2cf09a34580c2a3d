"""How long a file is, without decoding it."""

from __future__ import annotations

import io
import math
from contextlib import suppress
from fractions import Fraction
from pathlib import Path

import av
from av.container import InputContainer

from omni_pipeline.errors import OmniError
from omni_pipeline.media.container import BARE_FORMATS, open_media, used_streams
from omni_pipeline.media.packets import demux, may_restart, start_of
from omni_pipeline.media.source import Source

PADDING_S = 0.6  # the most by which a lossy codec makes a file seem longer: 4608 samples at 8 kHz
_EXACT_FORMATS = ("wav", "w64", "aiff", "flac")
_END_FORMATS = ("matroska,webm", "flv", "nut")  # their header holds the last timestamp, whatever the first is
_EXCERPTS = 64
_EXCERPT_BYTES = 1 << 15
_LARGE_FILE_BYTES = 8 << 20  # a smaller one is quickly counted


def stated_seconds(path: Path, longest_s: float = math.inf) -> float:
    """The length that a file states. It can be `PADDING_S` too long, and a damaged or forged file can state anything.

    A file that is clearly longer than `longest_s` is refused.
    """
    return checked_seconds(Source(path), longest_s)


def checked_seconds(source: Source, longest_s: float) -> float:
    """As `stated_seconds`. A pipe states nothing, and gives 0."""
    with open_media(source) as container:
        if source.is_pipe or not used_streams(container):
            return 0.0
        slack_s = 0.0 if container.format.name in _EXACT_FORMATS else PADDING_S
        seconds = (container.duration or 0) / av.time_base
        if container.format.name in _END_FORMATS:
            if all(stream.duration for stream in container.streams):  # only a guess from the bit rate sets these
                seconds = 0
            elif seconds > start_of(container):
                seconds -= start_of(container)
        if container.format.name in BARE_FORMATS:  # FFmpeg may have guessed from the first blocks' bit rate
            enough_s = longest_s + slack_s
            is_too_long = seconds > enough_s and _from_excerpts(source, container.format.name) > enough_s
            if not is_too_long:
                seconds = _sum_of_packets(container, enough_s)
        elif seconds <= 0 or (seconds > longest_s + slack_s and may_restart(container)):
            seconds = _end_of_packets(container, longest_s + slack_s)  # live recorders write no length
    check_length(seconds - slack_s, longest_s, source.name)
    return seconds


def check_length(seconds: float | Fraction, longest_s: float, name: object) -> None:
    if seconds > longest_s:
        limit = f"{longest_s / 3600:g} hours" if longest_s >= 3600 else f"{longest_s:g} s"
        raise OmniError(f"{name}: longer than the limit of {limit}")


def _from_excerpts(source: Source, format_name: str) -> float:
    """The length of a large file, by the bit rate at places all over it. 0 for a small one."""
    seconds = 0.0
    with source.open() as file:
        size = file.seek(0, io.SEEK_END)
        if size < _LARGE_FILE_BYTES:
            return 0.0
        for place in range(_EXCERPTS):
            file.seek(size * place // _EXCERPTS)
            excerpt = io.BytesIO(file.read(_EXCERPT_BYTES))
            with suppress(av.FFmpegError, OSError), av.open(excerpt, "r", format_name) as container:
                packets = list(container.demux(audio=0))[1:-2]  # both ends cut through a block, and the last is empty
                if packets:
                    held_s = float(sum(each.duration or 0 for each in packets) * packets[0].time_base)
                    seconds += held_s / sum(each.size for each in packets) * size / _EXCERPTS
    return seconds


def _sum_of_packets(container: InputContainer, enough_s: float) -> float:
    stream = container.streams.audio[0]
    tick = float(stream.time_base or 0)
    seconds = 0.0
    for packet in container.demux(stream):
        seconds += (packet.duration or 0) * tick
        if seconds > enough_s:
            break
    return seconds


def _end_of_packets(container: InputContainer, enough_s: float) -> float:
    streams = used_streams(container)
    ticks = {stream.index: float(stream.time_base or 0) for stream in streams}
    origin_s = start_of(container)
    seconds = 0.0
    for packet in demux(container, streams):
        if packet.pts is not None:
            seconds = max(seconds, (packet.pts + (packet.duration or 0)) * ticks[packet.stream_index] - origin_s)
            if seconds > enough_s:
                break
    return seconds
