"""One audio track, decoded and laid out by its timestamps."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, cast

import av
import numpy as np
import soxr

from omni_pipeline.events import Floats
from omni_pipeline.media.container import BARE_FORMATS
from omni_pipeline.media.packets import Reader
from omni_pipeline.media.source import Source

if TYPE_CHECKING:
    from omni_pipeline.media.packets import Packet

_JITTER_S = 0.1  # timestamps may be this far off without a gap, as in FFmpeg's own resampler
_LOUDEST_SAMPLE = 64.0  # float files may pass 1 by some headroom, but not by this
_MOST_PADDING = 4608  # samples that an encoder adds: two blocks of HE-AAC, or four of MP3
_TAGS = re.compile(rb"(?:APETAGEX.*?|TAG.{125})??ID3...(?P<size>....)|APETAGEX|TAG", re.DOTALL)


class Track:
    """Blocks of [channels, samples] at `rate`, from the input's start. A gap is silence, and nothing is dropped."""

    def __init__(self, source: Source, reader: Reader, rate: int) -> None:
        self._source = source
        self._reader = reader
        self._stream = cast(av.AudioStream, reader.stream)
        self._format = self._stream.container.format.name
        self._tick = float(self._stream.time_base or 0)
        self._rate = rate
        self._run: _Run | None = None
        self._run_start = 0  # in samples at `rate`
        self.damaged = False

    @property
    def seconds(self) -> float:
        """How far it has been decoded. From counts of samples: a sum of each block's seconds would drift."""
        before = self._run_start / self._rate
        return before + self._run.taken / self._run.rate if self._run else before

    @property
    def padding_s(self) -> float:
        """How much of its length may be an encoder's filling, which the file does not mark."""
        is_marked = "mp4" in self._format or self._format == "ogg"
        is_marked |= self._format == "mp3" and bool(self._stream.start_time)  # from LAME's header
        if is_marked or not self._stream.codec_context.codec.lossy:
            return 0.0
        return _MOST_PADDING / (self._stream.codec_context.sample_rate or self._rate)

    def __iter__(self) -> Iterator[Floats]:
        if self._stream.start_time is not None:
            yield from self._silence_until(self._stream.start_time * self._tick - self._reader.origin_s, 0)
        for frame in self._frames():
            if isinstance(frame, float):
                yield from self._silence_until(frame, _JITTER_S)
                continue
            if frame.pts is not None and self._format not in BARE_FORMATS:
                yield from self._silence_until(frame.pts * self._tick - self._reader.origin_s, _JITTER_S)
            block = self._checked(_to_float(frame)[:, : self._unpadded(frame)])
            if self._run is None or (self._run.rate, self._run.channels) != (frame.sample_rate, len(block)):
                yield from self._end_run()
                self._run = _Run(frame.sample_rate, len(block), self._rate)
            yield self._run.convert(block)
        yield from self._end_run()

    def _frames(self) -> Iterator[av.AudioFrame | float]:
        tag_bytes = 0
        for packet in self._reader.packets:
            if isinstance(packet, float):
                yield packet
                continue
            if tag_bytes <= 0 and self._format == "mp3":
                tag_bytes = _tag_size(packet)
            if tag_bytes > 0 and packet.size:
                tag_bytes -= packet.size
                continue
            self.damaged |= packet.is_corrupt and self._format != "wav"
            try:
                frames = self._stream.decode(packet)
            except av.FFmpegError:
                self.damaged = True
                continue
            yield from (frame for frame in frames if frame.samples)

    def _silence_until(self, second: float, jitter_s: float) -> Iterator[Floats]:
        if second <= self.seconds + jitter_s:
            return
        yield from self._end_run()
        while (missing := min(round(second * self._rate) - self._run_start, self._rate)) > 0:
            self._run_start += missing
            yield np.zeros((1, missing), np.float32)

    def _end_run(self) -> Iterator[Floats]:
        if self._run is not None:
            yield self._run.convert(np.empty((self._run.channels, 0), np.float32), last=True)
            self._run_start += self._run.given
            self._run = None

    def _checked(self, block: Floats) -> Floats:
        peak = np.abs(block).max()
        if not np.isfinite(peak):
            raise self._source.error(f"it holds NaN or infinite samples, near {self.seconds:.1f} s")
        if peak > _LOUDEST_SAMPLE:
            raise self._source.error("its float samples lie far outside -1 to 1; scale them first")
        return block

    def _unpadded(self, frame: av.AudioFrame) -> int:
        """How many of a block's samples are sound. AAC fills up its last block, and only an MP4 says by how much."""
        if "mp4" not in self._format or frame.pts is None or not self._stream.duration or self._source.is_pipe:
            return frame.samples
        ticks_left = (self._stream.start_time or 0) + self._stream.duration - frame.pts
        samples_left = round(ticks_left * self._tick * frame.sample_rate)
        return samples_left if 0 < samples_left < frame.samples else frame.samples


class _Run:
    """Resamples a stretch of sound that has no gap, one rate and one number of channels."""

    def __init__(self, rate: int, channels: int, wanted_rate: int) -> None:
        self.rate = rate
        self.channels = channels
        self.taken = 0
        self.given = 0
        self._resampler = None if rate == wanted_rate else soxr.ResampleStream(rate, wanted_rate, channels)

    def convert(self, block: Floats, last: bool = False) -> Floats:
        self.taken += block.shape[1]
        if self._resampler is not None:
            block = self._resampler.resample_chunk(np.ascontiguousarray(block.T), last).T
        self.given += block.shape[1]
        return block


def _tag_size(packet: Packet) -> int:
    """The bytes of the tags that begin here, or 0. MP3 files that were joined have their tags amid the sound."""
    tags = _TAGS.match(bytes(packet))
    if tags is None:
        return 0
    size = 0
    for byte in tags["size"] or b"":
        size = size << 7 | byte
    return tags.end() + size


def _to_float(frame: av.AudioFrame) -> Floats:
    if frame.format.name.startswith("s64"):  # av has no array type for these
        (frame,) = av.AudioResampler("dblp", frame.layout, frame.sample_rate).resample(frame)
    values = frame.to_ndarray()
    if not frame.format.is_planar:
        values = values.reshape(frame.samples, -1).T
    if values.dtype.kind == "f":
        return values.astype(np.float32)
    half = 2.0 ** (8 * values.itemsize - 1)
    middle = half if values.dtype.kind == "u" else 0.0
    return np.asarray((values - middle) / half, np.float32)
