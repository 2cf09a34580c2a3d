"""The media of one request: weighed against its bounds first, and only then decoded."""

from __future__ import annotations

import math
from collections.abc import Callable
from pathlib import Path

from omni_pipeline import ContextError, Frame, Recording
from omni_pipeline.events import INPUT_RATE, Floats, Picture
from omni_pipeline.media.length import PADDING_S, check_length, stated_seconds
from omni_pipeline.media.pictures import read_picture
from omni_pipeline.server import media
from omni_pipeline.server.errors import RequestError

LONGEST_REQUEST_S = 1800  # of all the sound and video in one request
MOST_PIXELS = 256_000_000  # of all its pictures, as they are kept
_TILE_PIXELS = 448 * 448  # the model sees a picture as up to nine such tiles, and a video's picture as one
_STILL_PIXELS = 20 * _TILE_PIXELS
_VIDEO_PIXELS = 64_000_000  # shared among a video's pictures, so that a short one loses nothing
POSITIONS_PER_TILE = 64


class Intake:
    """Call `expect` or `expect_file` for every part, and then read each.

    `context` is the LLM's, or 0 if that is not known. The decoding stops once `gone` says that the client has left.
    """

    def __init__(self, context: int = 0, gone: Callable[[], bool] = lambda: False) -> None:
        self.notices: list[str] = []
        self._context = context
        self._gone = gone
        self._expected_s = 0.0
        self._expected_pictures = 0
        self._samples = 0
        self._pixels = 0

    def expect(self, seconds: float = 0, pictures: int = 0) -> None:
        self._expected_s += seconds
        self._expected_pictures += pictures
        _check_total(self._expected_s)
        if self._context and self._expected_pictures * POSITIONS_PER_TILE >= self._context:
            count = self._expected_pictures
            raise ContextError(
                f"{count} pictures (a video has one a second) take {count * POSITIONS_PER_TILE} tokens or more, "
                f"and the context holds {self._context}; raise -c"
            )

    def expect_file(self, text: str, what: str, *, with_pictures: bool = False) -> None:
        """An uploaded sound or video, by the length that it states."""
        self._check_client()
        with media.uploaded(text, what) as path:
            seconds = max(stated_seconds(path, media.LONGEST_MESSAGE_S) - PADDING_S, 0)
        self.expect(seconds, math.floor(seconds) if with_pictures else 0)

    def count(self, sound: Floats) -> Floats:
        """Hold decoded sound to the bound too, since a file can state any length."""
        self._check_client()
        self._samples += len(sound)
        _check_total(self._samples / INPUT_RATE)
        return sound

    def sound(self, text: str, what: str) -> Floats:
        with media.uploaded(text, what) as path:
            return self.count(media.read_sound(path, media.LONGEST_MESSAGE_S))

    def picture(self, text: str, what: str) -> Picture:
        with media.uploaded(text, what) as path:
            return self.picture_at(path)

    def picture_at(self, path: Path) -> Picture:
        return self._keep(read_picture(path, self._share(_STILL_PIXELS)))

    def video(self, text: str, what: str, *, with_pictures: bool) -> list[Frame]:
        frames = []
        samples = 0
        with media.uploaded(text, what) as path:
            seconds = max(stated_seconds(path, media.LONGEST_MESSAGE_S), 1)
            most_pixels = self._share(max(int(_VIDEO_PIXELS / seconds), 2 * _TILE_PIXELS))
            video = Recording(path, pictures=with_pictures, most_pixels=most_pixels)
            for frame in video:
                samples += len(frame.sound)
                check_length(samples / INPUT_RATE - PADDING_S, media.LONGEST_MESSAGE_S, what)
                frames.append(Frame(self.count(frame.sound), tuple(map(self._keep, frame.pictures))))
            self.notices += [notice.replace(str(path), what) for notice in video.notices]
        return frames

    def _share(self, wanted: int) -> int:
        """The most pixels for the next picture. It is never shrunk below what the model sees of it."""
        fair = int(0.9 * MOST_PIXELS) // max(self._expected_pictures, 1)
        return min(wanted, max(fair, _TILE_PIXELS))

    def _keep(self, picture: Picture) -> Picture:
        self._check_client()
        if self._pixels + picture.size // 3 > MOST_PIXELS:
            raise RequestError(413, f"one input's pictures may hold {MOST_PIXELS // 10**6} megapixels in all")
        self._pixels += picture.size // 3
        return picture

    def _check_client(self) -> None:
        if self._gone():
            raise RequestError(409, "the client has gone")


def _check_total(seconds: float) -> None:
    if seconds > LONGEST_REQUEST_S:
        raise RequestError(413, f"one request's sound and video may last {LONGEST_REQUEST_S} s in all")
