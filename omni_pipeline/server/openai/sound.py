"""Sound in OpenAI's formats: bare PCM, G.711 and files, whole or piece by piece."""

from __future__ import annotations

import base64
import io
import math
from contextlib import suppress
from functools import cache
from typing import Literal

import av
import numpy as np
import soxr
from numpy.typing import NDArray

from omni_pipeline import OmniError
from omni_pipeline.events import Floats

Bare = Literal["pcm", "pcmu", "pcma"]

PCM_RATE = 24_000  # of "pcm16" and "audio/pcm", and of every engine's speech
RATES = {"pcm": PCM_RATE, "pcmu": 8000, "pcma": 8000}
FILES = {  # container, codec and media type
    "wav": ("wav", "pcm_s16le", "audio/wav"),
    "flac": ("flac", "flac", "audio/flac"),
    "mp3": ("mp3", "libmp3lame", "audio/mpeg"),
    "opus": ("ogg", "libopus", "audio/opus"),
    "aac": ("adts", "aac", "audio/aac"),
}
_AT_ONCE = {"flush_packets": "1", "page_duration": "100000"}  # or a muxer holds seconds of sound back
_NO_SOUND: Floats = np.empty(0, np.float32)


def as_base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def read_bare(text: str, kind: Bare, what: str) -> Floats:
    """The samples, still at the format's rate."""
    try:
        data = base64.b64decode(text, validate=True)
        pcm = np.frombuffer(data, "<i2") if kind == "pcm" else _g711_levels(kind)[np.frombuffer(data, np.uint8)]
    except ValueError:
        form = "whole 16-bit samples: mono, 24 kHz" if kind == "pcm" else "G.711"
        raise OmniError(f"{what} should be base64 of {form}, with no header") from None
    return pcm.astype(np.float32) / np.float32(32768)


def write_whole(samples: Floats, kind: str) -> bytes:
    """Unlike a stream, a whole file states its length."""
    if kind == "pcm" or not len(samples):
        return _pcm(samples).tobytes()
    file = io.BytesIO()
    muxer = _Muxer(file, kind)
    muxer.add(samples, final=True)
    return file.getvalue()


class SpeechEncoder:
    """Turns an engine's speech into a stream of bytes, at another speed if need be."""

    def __init__(self, kind: str, speed: float = 1) -> None:
        self.samples = 0  # given out so far, counted at `PCM_RATE`
        self._kind = kind
        self._tempo = _Tempo(speed) if speed != 1 else None
        self._resampler = soxr.ResampleStream(PCM_RATE, RATES.get(kind, PCM_RATE), 1)
        self._pipe = _Pipe()
        self._muxer = _Muxer(self._pipe, kind) if kind in FILES else None

    def add(self, samples: Floats = _NO_SOUND, *, final: bool = False) -> bytes:
        if self._tempo:
            samples = self._tempo.add(samples, final)
        self.samples += len(samples)
        if self._muxer:
            self._muxer.add(samples, final)
            return self._pipe.take()
        if self._kind == "pcm":
            return _pcm(samples).tobytes()
        return _g711(_pcm(self._resampler.resample_chunk(samples, last=final)), self._kind)


class _Pipe:
    """A file that cannot seek, so that a muxer never goes back to what has been sent."""

    def __init__(self) -> None:
        self._written: list[bytes] = []

    def write(self, data: bytes) -> int:
        self._written.append(bytes(data))
        return len(data)

    def take(self) -> bytes:
        written, self._written = self._written, []
        return b"".join(written)


class _Muxer:
    def __init__(self, file: _Pipe | io.BytesIO, kind: str) -> None:
        file_format, codec, _ = FILES[kind]
        self._container = av.open(file, "w", file_format, container_options=_AT_ONCE)
        stream = self._container.add_stream(codec, PCM_RATE, layout="mono")
        assert isinstance(stream, av.AudioStream)
        self._stream = stream

    def add(self, samples: Floats, final: bool) -> None:
        if len(samples):
            self._container.mux(self._stream.encode(_frame(_pcm(samples), "s16")))
        if final:
            self._container.mux(self._stream.encode(None))
            self._container.close()


class _Tempo:
    """Changes the speed and keeps the pitch."""

    def __init__(self, speed: float) -> None:
        self._graph = graph = av.filter.Graph()
        source = graph.add_abuffer(sample_rate=PCM_RATE, format="flt", layout="mono")
        steps = [speed] if 0.5 <= speed <= 2 else [math.sqrt(speed)] * 2  # the range in which the filter skips nothing
        graph.link_nodes(source, *(graph.add("atempo", str(step)) for step in steps), graph.add("abuffersink"))
        graph.configure()

    def add(self, samples: Floats, final: bool) -> Floats:
        if len(samples):
            self._graph.push(_frame(samples, "flt"))
        if final:
            self._graph.push(None)
        pieces = [_NO_SOUND]
        with suppress(av.BlockingIOError, av.EOFError):
            while True:
                pieces.append(np.asarray(self._graph.pull().to_ndarray()[0], np.float32))
        return np.concatenate(pieces)


def _pcm(samples: Floats) -> NDArray[np.int16]:
    return (np.clip(samples, -1, 1) * 32767).round().astype("<i2")


def _frame(samples: Floats | NDArray[np.int16], sample_format: str) -> av.AudioFrame:
    frame = av.AudioFrame.from_ndarray(samples[None], sample_format, "mono")
    frame.sample_rate = PCM_RATE
    return frame


@cache
def _g711_levels(kind: str) -> NDArray[np.int16]:
    """The sample that each byte stands for."""
    decoder = av.CodecContext.create({"pcmu": "pcm_mulaw", "pcma": "pcm_alaw"}[kind], "r")
    assert isinstance(decoder, av.AudioCodecContext)
    decoder.sample_rate = RATES[kind]
    decoder.layout = "mono"
    (frame,) = decoder.decode(av.Packet(bytes(range(256))))
    return np.array(frame.to_ndarray()[0], np.int16)


def _g711(pcm: NDArray[np.int16], kind: str) -> bytes:
    """The byte of the nearest level, for each sample."""
    levels = _g711_levels(kind).astype(np.float32)
    order = np.argsort(levels, kind="stable")
    borders = (levels[order][1:] + levels[order][:-1]) / 2
    return order[np.searchsorted(borders, pcm, side="right")].astype(np.uint8).tobytes()
