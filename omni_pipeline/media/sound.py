"""A file's sound as a stream of mono 16 kHz samples."""

from __future__ import annotations

from collections.abc import Iterator
from fractions import Fraction
from itertools import groupby
from pathlib import Path

import av
import av.stream
import numpy as np
import soxr
from numpy.typing import NDArray

from omni_pipeline.errors import OmniError
from omni_pipeline.events import INPUT_RATE, Floats
from omni_pipeline.media.container import open_media, wav_is_cut_short

_SILENT_CHANNEL = 0.03  # of the loudest channel's energy: 15 dB under it
_INVERTED = -0.5  # correlation with the loudest channel
_LOUDEST_SAMPLE = 64.0  # float files may pass 1 by some headroom, but not by this


class SoundTrack:
    """A file's sound. Making it decodes the track once, so that a bad file is refused before any model loads."""

    def __init__(self, path: Path, name: object, longest_s: float) -> None:
        self._path = path
        self._name = name
        self.seconds = Fraction()  # exact: summed as floats, the blocks of one second can come to more than 1
        self.damaged = False
        covariances: dict[int, NDArray[np.float64]] = {}  # by channel count, which can change within a track
        for rate, block in self._decode():
            if not np.isfinite(block).all():
                raise OmniError(f"{name}: it holds NaN or infinite samples, near {float(self.seconds):.1f} s")
            if np.abs(block).max() > _LOUDEST_SAMPLE:
                raise OmniError(f"{name}: its float samples lie far outside -1 to 1; scale them first")
            self.seconds += Fraction(block.shape[1], rate)
            check_length(self.seconds, longest_s, name)
            wide = block.astype(np.float64)
            covariances[len(block)] = covariances.get(len(block), 0.0) + wide @ wide.T
        self.damaged |= wav_is_cut_short(path)
        self._mixes = {channels: _mix(covariance) for channels, covariance in covariances.items()}

    def __iter__(self) -> Iterator[Floats]:
        return self.at(INPUT_RATE)

    def at(self, wanted_rate: int) -> Iterator[Floats]:
        for rate, blocks in groupby(self._decode(), lambda item: item[0]):
            mono = (self._mixes[len(block)] @ block for _, block in blocks)
            if rate == wanted_rate:
                yield from mono
            else:
                resampler = soxr.ResampleStream(rate, wanted_rate, 1)
                yield from map(resampler.resample_chunk, mono)
                yield resampler.resample_chunk(np.empty(0, np.float32), last=True)

    def _decode(self) -> Iterator[tuple[int, Floats]]:
        """The rate and [channels, samples] of each block."""
        with open_media(self._path, self._name) as container:
            stream = container.streams.best("audio")
            if stream is None:
                return
            for packet in container.demux(stream):
                try:
                    frames = packet.decode()
                except av.InvalidDataError:
                    self.damaged = True
                    continue
                self.damaged |= packet.is_corrupt and not container.format.name.startswith("wav")
                for frame in frames:
                    if isinstance(frame, av.AudioFrame) and frame.samples:
                        yield frame.sample_rate, _to_float(frame)[:, : _unpadded(frame, stream)]


def check_length(seconds: float | Fraction, longest_s: float, name: object) -> None:
    if seconds > longest_s:
        limit = f"{longest_s / 3600:g} hours" if longest_s >= 3600 else f"{longest_s:g} s"
        raise OmniError(f"{name}: longer than the limit of {limit}")


def _unpadded(frame: av.AudioFrame, stream: av.stream.Stream) -> int:
    """How many of a block's samples are sound. AAC fills up its last block, and only an MP4 says by how much."""
    if "mp4" not in stream.container.format.name or frame.pts is None or not stream.duration:
        return frame.samples
    ticks_left = (stream.start_time or 0) + stream.duration - frame.pts
    samples_left = round(ticks_left * (stream.time_base or 0) * frame.sample_rate)
    return samples_left if 0 < samples_left < frame.samples else frame.samples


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


def _mix(covariance: NDArray[np.float64]) -> Floats:
    """Each channel's weight. A plain mean would weaken speech on one channel, and cancel an inverted pair."""
    energy = covariance.diagonal()
    loudest = int(energy.argmax())
    used = energy >= _SILENT_CHANNEL * energy[loudest]
    inverted = covariance[loudest] < _INVERTED * np.sqrt(energy * energy[loudest])
    return np.asarray(np.where(inverted, -1, 1) * used / used.sum(), np.float32)
