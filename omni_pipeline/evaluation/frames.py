"""Which of a video's frames the harness shows, and reading them by their numbers."""

from __future__ import annotations

import bisect
import io
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple, TypeVar

import av
import numpy as np
from av.container import InputContainer
from PIL import Image

from omni_pipeline.events import INPUT_RATE, Floats, Picture
from omni_pipeline.media.container import open_media, video_stream
from omni_pipeline.media.framing import check_picture_size
from omni_pipeline.media.sound import SoundTrack
from omni_pipeline.media.source import Source

MOST_FRAMES = 64
LONGEST_SOUND_S = 3600
_JPEG_QUALITY = 95

T = TypeVar("T")


class Shot(NamedTuple):
    number: int  # of the frame, from 0
    second: float


Chooser = Callable[[int, float], list[Shot]]  # from a video's number of frames and its frames a second


def video_mme_shots(frames: int, fps: float) -> list[Shot]:
    return [Shot(number, number / fps) for number in _thinned(range(0, frames, max(round(fps), 1)))]


def daily_omni_shots(frames: int, fps: float) -> list[Shot]:
    duration = frames / fps
    if duration > MOST_FRAMES:
        seconds = [round(tenths * 0.1, 1) for tenths in _thinned(range(int(duration / 0.1)))]
    else:
        seconds = [float(second) for second in range(max(int(duration), 1))]
    return [Shot(min(int(second * fps), frames - 1), second) for second in seconds]


def _thinned(values: Sequence[T]) -> Sequence[T]:
    if len(values) <= MOST_FRAMES:
        return values
    return [values[(2 * place + 1) * len(values) // (2 * MOST_FRAMES)] for place in range(MOST_FRAMES)]


def read_shots(path: Path, choose: Chooser) -> tuple[list[Shot], list[Picture]]:
    """The chosen frames, as they are after the harness has passed them on as JPEG files."""
    source = Source(path)
    with open_media(source) as container:
        stream = video_stream(container)
        if stream is None or stream.codec_context is None or not stream.average_rate:
            raise source.error("it has no video that can be decoded")
        check_picture_size(stream.width, stream.height, path)
        packets = [(each.pts, each.is_keyframe, each.is_discard) for each in container.demux(stream) if each.size]
        stamps = sorted(stamp for stamp, _, hidden in packets if stamp is not None and not hidden)
        if not stamps or len(packets) < stream.frames:
            raise source.error("its video is cut short or damaged")
        keys = sorted(stamp for stamp, is_key, _ in packets if stamp is not None and is_key)
        shots = choose(len(stamps), float(stream.average_rate))
        frames = _frames_at(container, stream, [stamps[shot.number] for shot in shots], keys)
        pictures = [_through_jpeg(frame) for frame in frames]
    if len(pictures) < len(shots):
        raise source.error("its video is cut short or damaged")
    return shots, pictures


def read_sound(path: Path) -> Floats:
    track = SoundTrack(path, path, LONGEST_SOUND_S)
    if track.damaged:
        raise Source(path).error("its sound is cut short or damaged")
    return np.concatenate([np.empty(0, np.float32), *track])


def cut_at(sound: Floats, shots: Sequence[Shot]) -> list[Floats]:
    """A piece for each frame, up to the next. The last runs to the end."""
    starts = [int(shot.second * INPUT_RATE) for shot in shots]
    return [sound[start:end] for start, end in pairwise([*starts, len(sound)])]


def _frames_at(
    container: InputContainer, stream: av.VideoStream, stamps: Sequence[int], keys: Sequence[int]
) -> Iterator[av.VideoFrame]:
    """It seeks only where that passes a key frame, so no frame is decoded twice. It ends early if the video does."""
    decoded: Iterator[av.VideoFrame] = iter(())
    frame = None
    for stamp in stamps:
        key = keys[max(bisect.bisect_right(keys, stamp) - 1, 0)] if keys else stamps[0]
        if frame is None or key > (frame.pts or 0):
            container.seek(key, stream=stream)
            decoded = container.decode(stream)
        while frame is None or frame.pts is None or frame.pts < stamp:
            frame = next(decoded, None)
            if frame is None:
                return
        yield frame


def _through_jpeg(frame: av.VideoFrame) -> Picture:
    upright = np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90))
    file = io.BytesIO()
    Image.fromarray(upright).save(file, "JPEG", quality=_JPEG_QUALITY)
    return np.asarray(Image.open(file))
