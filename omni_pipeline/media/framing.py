"""Cuts input that arrives in packets of any size into the frames that an engine takes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from omni_pipeline.errors import OmniError
from omni_pipeline.events import Floats, Frame, Picture

MAX_PIXELS = 64_000_000
MAX_ASPECT = 100
MAX_SLICES = 9
MAX_TEXT = 4096  # characters in one frame


class Framer:
    """Makes frames of packets. Text and pictures go with the frame in which their packet begins; newer pictures win."""

    def __init__(self, samples: int) -> None:
        self._samples = samples
        self._held = Frame(np.empty(0, np.float32))

    def add(self, packet: Frame) -> Iterator[Frame]:
        check_frame(packet)
        self._held = Frame(
            sound=np.concatenate([self._held.sound, packet.sound], dtype=np.float32),
            pictures=tuple(picture.copy() for picture in packet.pictures) or self._held.pictures,
            force_listen=self._held.force_listen or packet.force_listen,
            text=self._held.text + packet.text,
            max_slices=packet.max_slices if packet.pictures else self._held.max_slices,
        )
        while len(self._held.sound) >= self._samples:
            whole, rest = np.split(self._held.sound, [self._samples])
            frame = replace(self._held, sound=whole)
            self._held = Frame(rest, force_listen=packet.force_listen and len(rest) > 0)
            yield frame

    def flush(self) -> Iterator[Frame]:
        """What is left, filled up with silence."""
        if len(self._held.sound) or self._held.pictures or self._held.text:
            missing = -len(self._held.sound) % self._samples if len(self._held.sound) else self._samples
            yield from self.add(Frame(np.zeros(missing, np.float32)))


def check_frame(frame: Frame) -> None:
    check_sound(frame.sound, "a frame's sound")
    for picture in frame.pictures:
        check_picture(picture)
    if not isinstance(frame.text, str) or len(frame.text) > MAX_TEXT:
        raise OmniError(f"a frame's text must be a string of {MAX_TEXT} characters at most")
    slices = frame.max_slices
    if slices is not None and not (type(slices) is int and 1 <= slices <= MAX_SLICES):
        raise OmniError(f"a frame's max_slices should be a whole number from 1 to {MAX_SLICES}, not {slices!r}")


def check_sound(sound: object, what: str) -> Floats:
    if not isinstance(sound, np.ndarray) or sound.ndim != 1 or sound.dtype.kind != "f":
        raise OmniError(f"{what} must be a one-dimensional float array: mono, 16 kHz, within -1 to 1")
    if not np.isfinite(sound).all():
        raise OmniError(f"{what} holds NaN or infinite samples")
    return sound


def check_picture(picture: object) -> Picture:
    if not isinstance(picture, np.ndarray) or picture.dtype != np.uint8 or picture.shape[2:] != (3,):
        raise OmniError("a picture must be a uint8 array of [height, width, 3]")
    check_picture_size(picture.shape[1], picture.shape[0], "a picture")
    return picture


def check_picture_size(width: int, height: int, what: object) -> None:
    if width * height > MAX_PIXELS:
        raise OmniError(f"{what}: {width}x{height} is over the limit of {MAX_PIXELS // 10**6} megapixels")
    if not min(width, height) or max(width, height) > MAX_ASPECT * min(width, height):
        raise OmniError(f"{what}: {width}x{height} is too thin; one side may be {MAX_ASPECT} times the other at most")
