"""What a video shows at each moment, as upright RGB arrays."""

from __future__ import annotations

import math
from collections import deque
from fractions import Fraction
from typing import TYPE_CHECKING, cast

import av
import numpy as np

from omni_pipeline.events import Picture
from omni_pipeline.media.container import DECODER_PIXELS
from omni_pipeline.media.framing import MAX_PIXELS, check_picture_size
from omni_pipeline.media.packets import Reader
from omni_pipeline.media.pictures import shrunk_size
from omni_pipeline.media.source import Source

if TYPE_CHECKING:
    from omni_pipeline.media.packets import Packet

_USUAL_RATE = Fraction(25)  # pictures a second, for a video that states none
_DECODER_THREADS = 2  # FFmpeg would start one for each CPU, beside the stages' own


class Screen:
    """Plays a video forwards. Times are seconds from the input's start. Unless it `decodes`, it only keeps time."""

    def __init__(self, source: Source, reader: Reader, *, decodes: bool, most_pixels: int | None) -> None:
        self._source = source
        self._reader = reader
        self._decodes = decodes
        self._most_pixels = most_pixels
        self._stream = stream = cast(av.VideoStream, reader.stream)
        stream.codec_context.thread_count = _DECODER_THREADS
        stream.codec_context.options = {"max_pixels": DECODER_PIXELS}
        tick = stream.time_base or Fraction(1, av.time_base)
        self._tick = float(tick)
        # In whole ticks, as the timestamps are: at 30 a second, Matroska starts a minute's last picture at 59.967.
        self._picture_s = max(1, round(1 / (stream.guessed_rate or _USUAL_RATE) / tick)) * self._tick
        self._end_s = 0.0  # of the packets read so far
        self._quiet_until_s = -math.inf
        self._packets: deque[Packet] = deque()  # read, and not yet decoded
        self._coming: deque[tuple[float, av.VideoFrame]] = deque()  # decoded, and not yet due
        self._next_s = 0.0  # when a picture with no timestamp is due
        self._shown: av.VideoFrame | None = None
        self.damaged = False

    def length_up_to(self, second: float) -> float:
        """The video's length, or `second` if it lasts longer."""
        while max(self._end_s, self._quiet_until_s) < second and self._read():
            pass
        return min(self._end_s, second)

    def pictures_at(self, second: float) -> tuple[Picture, ...]:
        """The picture on the screen. The first and the last one stand; a pipe has none until its first has come."""
        if not self._decodes:
            self.length_up_to(second)
            return ()
        while True:
            while self._coming and (self._shown is None or self._coming[0][0] <= second):
                self._shown = self._coming.popleft()[1]
            if self._coming:
                break
            if self._packets:
                self._decode(self._packets.popleft())
            elif self._quiet_until_s > second:
                break
            elif not self._read():
                if self._shown is None:
                    limit = f"{MAX_PIXELS // 10**6} megapixels"
                    raise self._source.error(
                        f"its video has no picture to decode: it is damaged, or over the limit of {limit}"
                    )
                break
        return () if self._shown is None else (self._upright(self._shown),)

    def _read(self) -> bool:
        packet = next(self._reader.packets, None)
        if packet is None:
            return False
        if isinstance(packet, float):
            self._quiet_until_s = packet
            return True
        if packet.size and not packet.is_discard:
            self._end_s = max(self._end_s, self._time(packet.pts, self._end_s) + self._picture_s)
        if self._decodes:
            self._packets.append(packet)
        return True

    def _decode(self, packet: Packet) -> None:
        try:
            frames = self._stream.decode(packet)
        except av.FFmpegError:
            self.damaged = True
            return
        for frame in frames:
            due_s = self._time(frame.pts, self._next_s)
            self._coming.append((due_s, frame))
            self._next_s = due_s + self._picture_s

    def _time(self, stamp: int | None, otherwise: float) -> float:
        return otherwise if stamp is None else round(stamp * self._tick - self._reader.origin_s, 6)

    def _upright(self, frame: av.VideoFrame) -> Picture:
        width = round(frame.width * (self._stream.sample_aspect_ratio or 1))
        check_picture_size(width, frame.height, self._source.name)
        size = shrunk_size(width, frame.height, self._most_pixels)
        method = "BILINEAR" if size == (width, frame.height) else "BICUBIC"
        picture = frame.to_ndarray(width=size[0], height=size[1], format="rgb24", interpolation=method)
        return np.ascontiguousarray(np.rot90(picture, round(frame.rotation / 90)), np.uint8)
