"""Input files as frames: one recording, or perf-duplex's numbered files."""

from __future__ import annotations

import hashlib
import itertools
import math
from collections.abc import Generator, Iterator
from contextlib import closing
from fractions import Fraction
from pathlib import Path

import numpy as np

from omni_pipeline.events import INPUT_RATE, Floats, Frame
from omni_pipeline.media.container import open_media, sound_streams, video_stream, wav_is_cut_short
from omni_pipeline.media.framing import check_picture_size
from omni_pipeline.media.length import check_length, checked_seconds
from omni_pipeline.media.packets import open_readers
from omni_pipeline.media.pictures import read_picture
from omni_pipeline.media.sound import SoundTrack, mixed_seconds
from omni_pipeline.media.source import Source
from omni_pipeline.media.track import Track
from omni_pipeline.media.video import Screen

LONGEST_INPUT_S = 4 * 3600
LONGEST_VOICE_S = 60
_TRIED_S = 30  # of a file's sound, before it is taken
_OVERHANG_S = 0.5  # video often outlasts its sound by a frame or two, which makes no second of its own


class Recording:
    """An audio or video file, a pipe or `-` as one-second frames, decoded as they are needed.

    Making it checks the header and the start, and raises `OmniError` for a bad one. `notices` lists what a user should
    be told, and grows if damage comes to light later. Pictures of more than `most_pixels` are shrunk to that many.
    """

    def __init__(
        self,
        path: Path | str,
        image: Path | str | None = None,
        *,
        pictures: bool = True,
        most_pixels: int | None = None,
    ) -> None:
        self._source = Source(path)
        self._still = read_picture(Path(image), most_pixels) if image else None
        self._wants_pictures = pictures
        self._most_pixels = most_pixels
        self._samples: int | None = None  # known once the input has been read to its end
        self.notices: list[str] = []
        self._has_video = self._check_streams()
        self.has_pictures = self._has_video or self._still is not None
        self._longest_s = math.inf if self._source.is_pipe else LONGEST_INPUT_S
        self._stated_s = checked_seconds(self._source, self._longest_s)
        if not self._source.is_pipe:
            self._try_start()

    @property
    def seconds(self) -> float:
        """The exact length. If the input has not been read to its end, this decodes all its sound."""
        if self._samples is None:
            self._source.make_seekable()
            self._samples = sum(len(frame.sound) for frame in self._frames(decode_video=False))
        return self._samples / INPUT_RATE

    @property
    def expected_seconds(self) -> float | None:
        """The length as far as it is known: exact after the end, and until then what a file states."""
        if self._samples is not None:
            return self._samples / INPUT_RATE
        return self._stated_s or None

    def __iter__(self) -> Iterator[Frame]:
        still = (self._still,) if self._still is not None and self._wants_pictures else ()
        for frame in self._frames(decode_video=self._wants_pictures):
            yield Frame(frame.sound, (*frame.pictures, *still))

    def digest(self) -> str:
        """Tells one input from another when reports are compared. For an unread pipe, it waits for the end."""
        if self._samples is None:
            self._source.make_seekable()
        digest = self._source.sha256()
        if self._still is not None:
            digest.update(self._still.tobytes())
        return digest.hexdigest()[:16]

    def _check_streams(self) -> bool:
        """Return whether there is video."""
        name = self._source.name
        with open_media(self._source) as container:
            tracks = len(sound_streams(container))
            unknown = len(container.streams.audio) - tracks
            video = video_stream(container)
            if video is not None and video.codec_context is None:
                raise self._source.error("FFmpeg has no decoder for its video")
            if video is not None and video.width:  # a stream that starts late has no size yet
                check_picture_size(video.width, video.height, name)
        if video is None and not tracks:
            raise self._source.error("it has neither sound nor video that FFmpeg can decode")
        if unknown:
            self.notices.append(f"{name}: FFmpeg has no decoder for {unknown} of its audio tracks, which are left out")
        elif not tracks:
            self.notices.append(f"{name} has no audio track, so it runs on silence")
        if wav_is_cut_short(self._source):
            self._note_damage()
        return video is not None

    def _try_start(self) -> None:
        """Decode a little, so that most bad files are refused before any model loads."""
        with closing(self._frames(decode_video=False)) as frames:
            for _ in itertools.islice(frames, _TRIED_S):
                pass
        if self._has_video and self._wants_pictures:
            with closing(self._frames(decode_video=True)) as frames:
                next(frames)

    def _frames(self, decode_video: bool) -> Generator[Frame, None, None]:
        source = self._source
        samples = 0
        with open_readers(source, video=True) as readers:
            screen = None
            if self._has_video:
                screen = Screen(source, readers.pop(), decodes=decode_video, most_pixels=self._most_pixels)
            tracks = [Track(source, reader, INPUT_RATE) for reader in readers]
            sounds = mixed_seconds(tracks, INPUT_RATE, self._longest_s, source.name)
            if screen is not None:
                sounds = _as_long_as(screen, sounds)
            for second, sound in enumerate(sounds):
                samples += len(sound)
                check_length(samples / INPUT_RATE, self._longest_s, source.name)
                yield Frame(sound, screen.pictures_at(second + 0.5) if screen else ())
            if any(track.damaged for track in tracks) or (screen is not None and screen.damaged):
                self._note_damage()
        if not samples:
            raise source.error("it holds no samples")
        self._samples = samples

    def _note_damage(self) -> None:
        text = f"{self._source.name} is cut short or damaged: using what it holds"
        if text not in self.notices:
            self.notices.append(text)


def _as_long_as(screen: Screen, sounds: Iterator[Floats]) -> Iterator[Floats]:
    """The seconds of sound, and then silence while the video lasts."""
    second = 0
    rest: Floats = np.empty(0, np.float32)
    for sound in sounds:
        if len(sound) < INPUT_RATE:
            rest = sound
        else:
            yield sound
            second += 1
    sound_s = second + len(rest) / INPUT_RATE
    if sound_s and screen.length_up_to(sound_s + 1) <= sound_s + _OVERHANG_S:
        if len(rest):
            yield rest
        return
    while (samples := round((screen.length_up_to(second + 1) - second) * INPUT_RATE)) > 0:
        yield np.pad(rest, (0, samples - len(rest)))
        rest = rest[:0]
        second += 1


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
        self.expected_seconds = float(sum(math.ceil(recording.seconds) for recording, _ in self._parts))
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


def read_voice(path: Path | Source, rate: int = INPUT_RATE) -> Floats:
    """A reference voice, whole. To read a pipe twice, give the same `Source` twice."""
    source = path if isinstance(path, Source) else Source(path)
    track = SoundTrack(source, source.name, LONGEST_VOICE_S, rate)
    if track.damaged:
        raise source.error("the reference voice is cut short or damaged")
    if track.seconds < Fraction(1, 10):
        raise source.error("a reference voice needs at least 0.1 s of sound")
    return np.concatenate(list(track))
