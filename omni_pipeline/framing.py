"""Cuts input that arrives in packets of any size into the frames that an engine takes."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from omni_pipeline.errors import OmniError
from omni_pipeline.events import Floats, Frame, Picture

MAX_PIXELS = 64_000_000
MAX_ASPECT = 100


class Framer:
    """A packet's pictures go with the frame in which it begins, and replace those of earlier packets there."""

    def __init__(self, samples: int) -> None:
        self._samples = samples
        self._sound: Floats = np.empty(0, np.float32)
        self._pictures: tuple[Picture, ...] = ()
        self._force_listen = False

    def add(self, packet: Frame) -> Iterator[Frame]:
        _check(packet)
        self._sound = np.concatenate([self._sound, packet.sound], dtype=np.float32)
        self._pictures = tuple(picture.copy() for picture in packet.pictures) or self._pictures
        self._force_listen |= packet.force_listen
        while len(self._sound) >= self._samples:
            yield Frame(self._sound[: self._samples], self._pictures, self._force_listen)
            self._sound, self._pictures = self._sound[self._samples :], ()
            self._force_listen = packet.force_listen and len(self._sound) > 0

    def flush(self) -> Iterator[Frame]:
        """What is left, filled up with silence."""
        if len(self._sound) or self._pictures:
            yield from self.add(Frame(np.zeros(self._samples - len(self._sound), np.float32)))


def _check(packet: Frame) -> None:
    sound = packet.sound
    if not isinstance(sound, np.ndarray) or sound.ndim != 1 or sound.dtype.kind != "f":
        raise OmniError("a frame's sound must be a one-dimensional float array: mono, 16 kHz, within -1 to 1")
    if not np.isfinite(sound).all():
        raise OmniError("a frame's sound holds NaN or infinite samples")
    for picture in packet.pictures:
        if not isinstance(picture, np.ndarray) or picture.dtype != np.uint8 or picture.shape[2:] != (3,):
            raise OmniError("a picture must be a uint8 array of [height, width, 3]")
        check_picture_size(picture.shape[1], picture.shape[0], "a picture")


def check_picture_size(width: int, height: int, what: object) -> None:
    if width * height > MAX_PIXELS:
        raise OmniError(f"{what}: {width}x{height} is over the limit of {MAX_PIXELS // 10**6} megapixels")
    if not min(width, height) or max(width, height) > MAX_ASPECT * min(width, height):
        raise OmniError(f"{what}: {width}x{height} is too thin; one side may be {MAX_ASPECT} times the other at most")
