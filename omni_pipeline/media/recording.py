"""Input files as frames: one recording, or perf-duplex's numbered files."""

from __future__ import annotations

import hashlib
import itertools
import math
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import av
import numpy as np

from omni_pipeline.errors import OmniError
from omni_pipeline.events import INPUT_RATE, Floats, Frame, Picture
from omni_pipeline.media.container import open_media
from omni_pipeline.media.framing import Framer, check_picture_size
from omni_pipeline.media.pictures import moving_pictures, read_picture, video_pictures
from omni_pipeline.media.sound import SoundTrack, check_length

LONGEST_INPUT_S = 4 * 3600
LONGEST_VOICE_S = 60
_STILL_FORMATS = ("image2", "_pipe")  # how FFmpeg's readers of single pictures are named


class Recording:
    """An audio or video file as one-second frames, decoded as they are needed.

    Making it checks the file and raises `OmniError` for a bad one. `notices` lists what a user should be told.
    """

    def __init__(self, path: Path | str, image: Path | str | None = None, *, pictures: bool = True) -> None:
        self._name = path
        self._path = self._seekable(Path(path))
        self._still = read_picture(Path(image)) if image else None
        self._wants_pictures = pictures
        self.notices: list[str] = []
        has_sound, self._video_s, self._delay_s = self._survey()
        self._track = SoundTrack(self._path, path, LONGEST_INPUT_S) if has_sound else None
        self.seconds = self._delay_s + self._track.seconds if self._track else 0.0
        if self._video_s > self.seconds + 0.5:  # a video track often outlasts its sound by a frame or two
            self.seconds = self._video_s
        if not self.seconds:
            raise OmniError(f"{path}: it holds no samples")
        if self._track is None:
            self.notices.append(f"{path} has no audio track, so it runs on silence")
        elif self._track.damaged:
            self.notices.append(f"{path} is cut short or damaged: using the {self._track.seconds:.1f} s that it holds")
        self.has_pictures = bool(self._video_s) or self._still is not None

    def __iter__(self) -> Iterator[Frame]:
        videos: Iterator[tuple[Picture, ...]] = itertools.repeat(())
        if self._video_s and self._wants_pictures:
            videos = ((picture,) for picture in video_pictures(self._path, self._name))
        still = (self._still,) if self._still is not None and self._wants_pictures else ()
        for sound, video in zip(self._seconds_of_sound(), videos, strict=False):
            yield Frame(sound, video + still)

    def digest(self) -> str:
        """Tells one input from another when reports are compared."""
        with self._path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256")
        digest.update(b"" if self._still is None else self._still.tobytes())
        return digest.hexdigest()[:16]

    def _seconds_of_sound(self) -> Iterator[Floats]:
        framer, left = Framer(INPUT_RATE), round(self.seconds * INPUT_RATE)
        lead = np.zeros(round(self._delay_s * INPUT_RATE), np.float32)
        for block in itertools.chain([lead], self._track or (), itertools.repeat(np.zeros(INPUT_RATE, np.float32))):
            for frame in framer.add(Frame(block)):
                yield frame.sound[:left]
                left -= INPUT_RATE
                if left <= 0:
                    return

    def _survey(self) -> tuple[bool, float, float]:
        """Whether there is sound, the video's length, and how long after the video the sound starts."""
        with open_media(self._path, self._name) as container:
            if container.format.name.endswith(_STILL_FORMATS):
                raise OmniError(f"{self._name}: a still picture; give it with --image, beside a recording")
            audio, video = container.streams.best("audio"), moving_pictures(container)
            if audio is None and video is None:
                raise OmniError(f"{self._name}: it has neither sound nor video")
            if video is None:
                return True, 0.0, 0.0
            check_picture_size(video.width, video.height, self._name)
            check_length((container.duration or 0) / av.time_base, LONGEST_INPUT_S, self._name)
            origin = (container.start_time or 0) / av.time_base
            delay = float((audio.start_time or 0) * (audio.time_base or 0)) - origin if audio else 0.0
            # Live recorders write no length, so the packets are counted instead.
            frame_s, length = 1 / float(video.guessed_rate or 25), 0.0
            for packet in container.demux(video):
                if packet.size:
                    at = length if packet.pts is None else float(packet.pts * packet.time_base) - origin
                    length = max(length, at + frame_s)
                    check_length(length, LONGEST_INPUT_S, self._name)
            return audio is not None, length, min(max(delay, 0.0), length)

    def _seekable(self, path: Path) -> Path:
        """A pipe is copied to a temporary file, since the input is read more than once."""
        if not path.is_fifo():
            return path
        self._spool = tempfile.NamedTemporaryFile(prefix="omni-input-")  # noqa: SIM115 - lives as long as this object
        with path.open("rb") as pipe:
            shutil.copyfileobj(pipe, self._spool)
        self._spool.flush()
        return Path(self._spool.name)


class NumberedFrames:
    """Frame i is PREFIX, i in four digits and `.wav`, with the `.jpg` of that name if there is one."""

    def __init__(self, prefix: str, count: int, *, pictures: bool = True) -> None:
        self._parts = []
        for index in range(count):
            picture = Path(f"{prefix}{index:04d}.jpg")
            recording = Recording(f"{prefix}{index:04d}.wav")
            if picture.exists():
                read_picture(picture)
            self._parts.append((recording, picture if picture.exists() else None))
        self._wants_pictures = pictures
        self.seconds = float(sum(math.ceil(recording.seconds) for recording, _ in self._parts))
        self.notices = [notice for recording, _ in self._parts for notice in recording.notices]
        self.has_pictures = any(picture for _, picture in self._parts)

    def __iter__(self) -> Iterator[Frame]:
        for recording, picture in self._parts:
            sound = np.concatenate([frame.sound for frame in recording])
            pictures = (read_picture(picture),) if picture and self._wants_pictures else ()
            yield Frame(np.pad(sound, (0, -len(sound) % INPUT_RATE)), pictures)

    def digest(self) -> str:
        digest = hashlib.sha256()
        for recording, picture in self._parts:
            digest.update(recording.digest().encode() + (picture.read_bytes() if picture else b""))
        return digest.hexdigest()[:16]


def read_voice(path: Path, rate: int = INPUT_RATE) -> Floats:
    """A reference voice, whole."""
    track = SoundTrack(path, path, LONGEST_VOICE_S)
    if track.damaged:
        raise OmniError(f"{path}: the reference voice is cut short or damaged")
    if track.seconds < 0.1:
        raise OmniError(f"{path}: a reference voice needs at least 0.1 s of sound")
    return np.concatenate(list(track.at(rate)))
