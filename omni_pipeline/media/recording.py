"""Input files as frames: one recording, or perf-duplex's numbered files."""

from __future__ import annotations

import hashlib
import itertools
import math
import shutil
import tempfile
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path

import av
import numpy as np

from omni_pipeline.errors import OmniError
from omni_pipeline.events import INPUT_RATE, Floats, Frame, Picture
from omni_pipeline.media.container import open_media
from omni_pipeline.media.framing import Framer, check_picture_size
from omni_pipeline.media.pictures import moving_pictures, picture_ends, read_picture, video_pictures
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
        self._video_samples = 0  # the video's length. Every length here is in samples at INPUT_RATE
        self._lead_samples = 0  # how long after the video the sound starts
        self._track = self._survey()
        self._samples = self._lead_samples + _to_samples(self._track.seconds) if self._track else 0
        if self._video_samples > self._samples + INPUT_RATE // 2:  # video often outlasts its sound by a frame or two
            self._samples = self._video_samples
        if not self._samples:
            raise OmniError(f"{path}: it holds no samples")
        self.seconds = self._samples / INPUT_RATE
        if self._track is None:
            self.notices.append(f"{path} has no audio track, so it runs on silence")
        elif self._track.damaged:
            held_s = float(self._track.seconds)
            self.notices.append(f"{path} is cut short or damaged: using the {held_s:.1f} s that it holds")
        self.has_pictures = self._video_samples > 0 or self._still is not None

    def __iter__(self) -> Iterator[Frame]:
        videos: Iterator[tuple[Picture, ...]] = itertools.repeat(())
        if self._video_samples and self._wants_pictures:
            videos = ((picture,) for picture in video_pictures(self._path, self._name))
        still = (self._still,) if self._still is not None and self._wants_pictures else ()
        for sound, video in zip(self._seconds_of_sound(), videos, strict=False):
            yield Frame(sound, video + still)

    def digest(self) -> str:
        """Tells one input from another when reports are compared."""
        with self._path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256")
        if self._still is not None:
            digest.update(self._still.tobytes())
        return digest.hexdigest()[:16]

    def _seconds_of_sound(self) -> Iterator[Floats]:
        framer = Framer(INPUT_RATE)
        left = self._samples
        lead = np.zeros(self._lead_samples, np.float32)
        silence = itertools.repeat(np.zeros(INPUT_RATE, np.float32))
        for block in itertools.chain([lead], self._track or (), silence):
            for frame in framer.add(Frame(block)):
                yield frame.sound[:left]
                left -= INPUT_RATE
                if left <= 0:
                    return

    def _survey(self) -> SoundTrack | None:
        """Measure the video, if there is one, and return the sound, if there is any."""
        with open_media(self._path, self._name) as container:
            if container.format.name.endswith(_STILL_FORMATS):
                raise OmniError(f"{self._name}: a still picture; give it with --image, beside a recording")
            audio = container.streams.best("audio")
            video = moving_pictures(container)
            if audio is None and video is None:
                raise OmniError(f"{self._name}: it has neither sound nor video")
            if video is not None:
                check_picture_size(video.width, video.height, self._name)
                check_length((container.duration or 0) / av.time_base, LONGEST_INPUT_S, self._name)
                origin = Fraction(container.start_time or 0, av.time_base)
                for end in picture_ends(container, video):  # live recorders write no length
                    self._video_samples = max(self._video_samples, _to_samples(end - origin))
                    check_length(self._video_samples / INPUT_RATE, LONGEST_INPUT_S, self._name)
                if audio is not None:
                    lead = _to_samples((audio.start_time or 0) * (audio.time_base or 0) - origin)
                    self._lead_samples = min(max(lead, 0), self._video_samples)
        return None if audio is None else SoundTrack(self._path, self._name, LONGEST_INPUT_S)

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
                read_picture(picture)  # a bad one is refused before any model loads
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
    if track.seconds < Fraction(1, 10):
        raise OmniError(f"{path}: a reference voice needs at least 0.1 s of sound")
    return np.concatenate(list(track.at(rate)))


def _to_samples(seconds: Fraction) -> int:
    return round(seconds * INPUT_RATE)
