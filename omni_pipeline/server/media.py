"""A client's media, named by path or sent as base64, as arrays."""

from __future__ import annotations

import base64
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

import numpy as np

from omni_pipeline.errors import OmniError
from omni_pipeline.events import INPUT_RATE, Floats
from omni_pipeline.media.length import check_length
from omni_pipeline.media.sound import SoundTrack
from omni_pipeline.server.access import MAX_MESSAGE_BYTES
from omni_pipeline.server.errors import RequestError

LONGEST_STEP_S = 30  # of sound in one duplex input
LONGEST_MESSAGE_S = 600  # of a sound or a video in a chat message
MOST_STEP_PICTURES = 16
_LOUDEST_SAMPLE = 64.0


def plain_file(path: Path) -> Path:
    """Refuse what could keep a reader waiting, or fill the memory."""
    try:
        if not path.is_file():
            raise OmniError(f"{path}: {'not a regular file' if path.exists() else 'no such file'}")
        if path.stat().st_size > MAX_MESSAGE_BYTES:
            raise RequestError(413, f"{path}: over the limit of {MAX_MESSAGE_BYTES >> 20} MiB")
    except OSError as error:
        raise OmniError(f"{path}: {error.strerror}") from None
    return path


def read_sound(path: Path, longest_s: float) -> Floats:
    track = SoundTrack(path, path, longest_s)
    if track.damaged or not track.seconds:
        raise OmniError(f"{path}: {'cut short or damaged' if track.damaged else 'it holds no samples'}")
    return np.concatenate(list(track))


def decode_sound(text: str, what: str, longest_s: float) -> Floats:
    data = _decode(text, what)
    if len(data) % 4 or data.startswith(b"RIFF"):
        raise OmniError(f"{what} should be bare float32 samples: mono, 16 kHz, with no header")
    sound = np.frombuffer(data, "<f4").astype(np.float32)
    check_length(len(sound) / INPUT_RATE, longest_s, what)
    if not (np.abs(sound) <= _LOUDEST_SAMPLE).all():
        raise OmniError(f"{what} holds NaN, or samples far outside -1 to 1; it should be float32")
    return sound


def encode_sound(samples: Floats) -> str:
    return base64.b64encode(samples.astype("<f4").tobytes()).decode()


def uploaded(text: str, what: str) -> AbstractContextManager[Path]:
    """As `as_file`, for base64."""
    return as_file(_decode(text, what), what)


@contextmanager
def as_file(data: bytes, what: str) -> Iterator[Path]:
    """An upload as a temporary file, for the readers of `media/`. Their errors call it `what`."""
    with tempfile.NamedTemporaryFile(prefix="omni-upload-") as file:
        file.write(data)
        file.flush()
        try:
            yield Path(file.name)
        except RequestError:  # which has a status of its own, and names no file
            raise
        except OmniError as error:
            raise OmniError(str(error).replace(file.name, what)) from None


def _decode(text: str, what: str) -> bytes:
    if text.startswith(("http://", "https://", "file://")):
        raise OmniError(f"{what} is an address, and this server fetches nothing: send the file as base64")
    if text.startswith("data:"):
        text = text.partition(";base64,")[2]
    try:
        return base64.b64decode("".join(text.split()), validate=True)
    except ValueError:
        raise OmniError(f"{what} is not valid base64") from None
