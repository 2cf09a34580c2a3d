"""Stills and video as upright RGB arrays."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path

import av
import av.container
import av.stream
import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from omni_pipeline.errors import OmniError
from omni_pipeline.events import Picture
from omni_pipeline.media.container import check_start, open_media
from omni_pipeline.media.framing import MAX_PIXELS, check_picture_size

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")  # none of these runs another program
_USUAL_RATE = Fraction(25)  # pictures a second, for a video that states none
_DECODER_THREADS = 2  # FFmpeg would start one for each CPU, beside the stages' own


def read_picture(path: Path) -> Picture:
    try:
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
            check_start(file, path)
            Image.init()
            with Image.open(file, formats=[name for name in _FORMATS if name in Image.OPEN]) as image:
                check_picture_size(*image.size, path)
                return _to_rgb(ImageOps.exif_transpose(image))
    except Image.DecompressionBombError:
        raise OmniError(f"{path}: over the limit of {MAX_PIXELS // 10**6} megapixels") from None
    except UnidentifiedImageError:
        raise OmniError(f"{path}: not a picture in a known format ({', '.join(_FORMATS)})") from None
    except (OSError, ValueError, SyntaxError) as error:
        raise OmniError(f"{path}: {getattr(error, 'strerror', None) or error}") from None


def _to_rgb(image: Image.Image) -> Picture:
    if image.mode.startswith("I"):  # 16-bit grey, which Pillow's own conversion clips to white
        image = Image.fromarray((np.asarray(image).clip(0, 65535) // 257).astype(np.uint8))
    elif image.mode == "F":
        values = np.nan_to_num(np.asarray(image))
        image = Image.fromarray((values * (255 if values.max() <= 1 else 1)).clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(image.convert("RGB"))


def moving_pictures(container: av.container.InputContainer) -> av.VideoStream | None:
    """The video stream, if any. An audio file's cover art is not one."""
    streams = container.streams.video
    return next((each for each in streams if not each.disposition & av.stream.Disposition.attached_pic), None)


def picture_ends(container: av.container.InputContainer, stream: av.VideoStream) -> Iterator[Fraction]:
    """When each picture leaves the screen, in seconds, without decoding it."""
    tick = stream.time_base or Fraction(1, av.time_base)
    # In whole ticks, as the timestamps are: at 30 a second, Matroska starts a minute's last picture at 59.967.
    duration = max(1, round(1 / (stream.guessed_rate or _USUAL_RATE) / tick))
    end = stream.start_time or 0
    for packet in container.demux(stream):
        if packet.size:
            end = (end if packet.pts is None else packet.pts) + duration
            yield end * tick


def video_pictures(path: Path, name: object) -> Iterator[Picture]:
    """What is on the screen in the middle of each second, without end: the last picture stands."""
    with open_media(path, name) as container:
        stream = moving_pictures(container)
        if stream is None:
            raise OmniError(f"{name}: it has no video")
        origin = (container.start_time or 0) / av.time_base
        stretch = float(stream.sample_aspect_ratio or 1)
        rate = float(stream.guessed_rate or _USUAL_RATE)
        shown = None
        second = 0
        for index, frame in enumerate(_video_frames(container, stream)):
            at = index / rate if frame.pts is None else frame.time - origin
            while at > second + 0.5:
                yield _upright(shown or frame, stretch, name)
                second += 1
            shown = frame
        if shown is None:
            raise OmniError(f"{name}: its video has no picture that can be decoded")
        last = _upright(shown, stretch, name)
    yield from itertools.repeat(last)


def _video_frames(container: av.container.InputContainer, stream: av.VideoStream) -> Iterator[av.VideoFrame]:
    stream.codec_context.thread_count = _DECODER_THREADS
    for packet in container.demux(stream):
        try:
            yield from packet.decode()
        except av.InvalidDataError:
            if not packet.is_corrupt:  # a file that is cut short ends in half a packet
                raise


def _upright(frame: av.VideoFrame, stretch: float, name: object) -> Picture:
    width = round(frame.width * stretch)
    check_picture_size(width, frame.height, name)
    picture = frame.to_ndarray(width=width, height=frame.height, format="rgb24")
    return np.ascontiguousarray(np.rot90(picture, round(frame.rotation / 90)), np.uint8)
