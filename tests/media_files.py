"""Writes recordings whose sound and pictures say when they were made."""

import os
import threading
from contextlib import suppress
from fractions import Fraction
from typing import NamedTuple

import av
import numpy as np

FPS = 5


class Voice(NamedTuple):
    """A track: a tone during each span of seconds, and no packets between the spans."""

    hertz: int
    spans: list[tuple[float, float]]
    rate: int = 16000
    gains: tuple[float, ...] = (1,)


def shade(second):
    return 20 + 8 * (second % 28)


def write_recording(path, voices, video_s=0, codec="aac", start_s=0, size=(32, 16), options=None):
    """The streams are written one after another, so a long file is badly interleaved."""
    with av.open(path, "w", options=options) as container:
        video = None
        if video_s:
            video = container.add_stream("libx264", rate=FPS, width=size[0], height=size[1], options={"threads": "1"})
        layouts = [("mono", "stereo")[len(voice.gains) - 1] for voice in voices]
        streams = [container.add_stream(codec, v.rate, layout=each) for v, each in zip(voices, layouts, strict=True)]
        for index in range(round(video_s * FPS)):
            frame = av.VideoFrame.from_ndarray(np.full((*size[::-1], 3), shade(index // FPS), np.uint8), "rgb24")
            frame.pts, frame.time_base = start_s * FPS + index, Fraction(1, FPS)
            container.mux(video.encode(frame))
        if video:
            container.mux(video.encode())
        for voice, stream, layout in zip(voices, streams, layouts, strict=True):
            container.mux(_packets(voice, stream, layout, start_s))
    return path


def _packets(voice, stream, layout, start_s):
    """One tone from the first span to the last, less the packets that a bad line would have lost."""
    first, last = voice.spans[0][0], voice.spans[-1][1]
    tone = 0.3 * np.sin(2 * np.pi * voice.hertz * np.arange(round((last - first) * voice.rate)) / voice.rate)
    packets = []
    for offset in range(0, len(tone), 1024):
        block = np.outer(voice.gains, tone[offset : offset + 1024]).astype(np.float32)
        frame = av.AudioFrame.from_ndarray(block, "fltp", layout)
        frame.sample_rate, frame.time_base = voice.rate, Fraction(1, voice.rate)
        frame.pts = round((start_s + first) * voice.rate) + offset
        packets += stream.encode(frame)
    packets += stream.encode()
    gaps = [(before[1], after[0]) for before, after in zip(voice.spans, voice.spans[1:], strict=False)]
    return [p for p in packets if not any(start <= p.pts * p.time_base - start_s < end for start, end in gaps)]


def strength(sound, hertz):
    """The amplitude of one tone, in the middle of a second."""
    middle = np.pad(sound, (0, 16000 - len(sound)))[6400:9600]
    return 2 * abs(np.mean(middle * np.exp(2j * np.pi * hertz * np.arange(len(middle)) / 16000)))


def piped(path, *parts):
    """A named pipe that delivers `parts`: bytes, or an event to wait for."""

    def write():
        with suppress(BrokenPipeError), path.open("wb") as pipe:
            for part in parts:
                if isinstance(part, bytes):
                    pipe.write(part)
                    pipe.flush()
                else:
                    part.wait()

    os.mkfifo(path)
    threading.Thread(target=write, daemon=True).start()
    return path
