"""Each stream's packets, on one clock for the whole file."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import av
import av.format
import av.stream
from av.container import InputContainer

from omni_pipeline.media.container import open_media, used_streams
from omni_pipeline.media.source import Source

if TYPE_CHECKING:
    Packet: TypeAlias = av.Packet[Any]

_INTERLEAVE_S = 10  # how far apart FFmpeg's writers may store what belongs together
_RESTART_BACK_S = 0.5  # a step of the timestamps beyond these two is a new clock, not an overlap or a gap
_RESTART_FORWARD_S = 3600
_NEXT_PACKET_S = 1


@dataclass
class Reader:
    """One stream. A number among its packets says that nothing more will come before that second of the input."""

    stream: av.stream.Stream
    origin_s: float  # the timestamp at which the input starts
    packets: Iterator[Packet | float]


@contextmanager
def open_readers(source: Source, *, video: bool) -> Iterator[list[Reader]]:
    """A reader for each audio track, and last for the video."""
    with ExitStack() as stack:
        container = stack.enter_context(open_media(source))
        origin_s = start_of(container)
        streams = [stream for stream in used_streams(container) if video or stream.type == "audio"]
        if source.is_pipe:
            splitter = _Splitter(container, streams)
            yield [Reader(stream, origin_s, splitter.packets(stream.index)) for stream in streams]
            return
        # Each stream reads the file for itself, so that nothing piles up, however far apart the streams are stored.
        readers: list[Reader] = []
        for stream in streams:
            if readers:
                container = stack.enter_context(open_media(source))
            own = container.streams[stream.index]
            readers.append(Reader(own, origin_s, demux(container, [own])))
        yield readers


def start_of(container: InputContainer) -> float:
    return (container.start_time or 0) / av.time_base


def may_restart(container: InputContainer) -> bool:
    """Whether files of this format can be joined end to end, as MPEG-TS and Ogg can."""
    return av.format.Flags.ts_discont in av.format.Flags(container.format.flags)


def demux(container: InputContainer, streams: Sequence[av.stream.Stream]) -> Iterator[Packet]:
    """The packets of `streams`, as they are stored. Where the timestamps restart, these go on."""
    if not may_restart(container):
        yield from container.demux(list(streams))
        return
    clock = _Clock()
    wanted = {stream.index for stream in streams}
    for packet in container.demux(used_streams(container)):
        clock.correct(packet)
        if packet.stream.index in wanted:
            yield packet


@dataclass
class _Place:
    """Where a stream has got to, in seconds."""

    stamp: float  # of its last packet, as stored
    shift: float
    end: float  # of all its packets, shifted


class _Clock:
    """Puts each part of a joined file after the one before, with one shift for all its streams."""

    def __init__(self) -> None:
        self._shift = 0.0
        self._places: dict[int, _Place] = {}

    def correct(self, packet: Packet) -> None:
        if packet.dts is None or packet.pts is None:
            return
        tick = float(packet.time_base)
        stamp = packet.dts * tick
        last = self._places.get(packet.stream.index)
        shift = self._shift_for(last, stamp, packet.pts * tick)
        end = (packet.pts + (packet.duration or 0)) * tick + shift
        if last is not None:
            end = max(end, last.end)  # pictures are not stored in the order in which they are shown
        self._places[packet.stream.index] = _Place(stamp, shift, end)
        packet.dts += round(shift / tick)
        packet.pts += round(shift / tick)

    def _shift_for(self, last: _Place | None, stamp: float, due: float) -> float:
        if last is None:
            return self._shift
        step = stamp - last.stamp
        if last.shift == self._shift:
            if not -_RESTART_BACK_S < step < _RESTART_FORWARD_S:
                self._shift = max(place.end for place in self._places.values()) - due
        elif 0 <= step < _NEXT_PACKET_S:
            return last.shift  # the old part's last packets can come after the new part's first
        elif due + self._shift < last.end:
            # This stream starts earlier in the new part than the one that was seen first, so the part moves up.
            moved = [place for place in self._places.values() if place.shift == self._shift]
            self._shift = last.end - due
            for place in moved:
                place.shift = self._shift
        return self._shift


class _Splitter:
    """Shares one reading of a pipe among its streams. A stream that pauses holds the others up only for a while."""

    def __init__(self, container: InputContainer, streams: Sequence[av.stream.Stream]) -> None:
        self._origin_s = start_of(container)
        self._packets = demux(container, streams)
        self._waiting: dict[int, deque[Packet]] = {stream.index: deque() for stream in streams}

    def packets(self, index: int) -> Iterator[Packet | float]:
        own = self._waiting[index]
        while True:
            while own:
                yield own.popleft()
            packet = next(self._packets, None)
            if packet is None:
                return
            self._waiting[packet.stream.index].append(packet)
            if not own and packet.pts is not None:
                yield float(packet.pts * packet.time_base) - self._origin_s - _INTERLEAVE_S
