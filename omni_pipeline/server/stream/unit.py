"""The prefills that wait for one decode."""

from __future__ import annotations

import numpy as np

from omni_pipeline import Frame, Message
from omni_pipeline.events import INPUT_RATE, Floats, Picture
from omni_pipeline.media.pictures import read_picture
from omni_pipeline.server import media
from omni_pipeline.server.access import Access
from omni_pipeline.server.errors import RequestError
from omni_pipeline.server.stream.requests import Prefill

_MOST_PREFILLS = 256


class Unit:
    """They join into one input, which has the first one's number."""

    def __init__(self, cnt: int, duplex: bool) -> None:
        self.cnt = cnt
        self._longest_s = media.LONGEST_STEP_S if duplex else media.LONGEST_MESSAGE_S
        self._items: list[str | Floats | Picture] = []
        self._pixels = media.PixelBudget()
        self._prefills = self._samples = 0

    def add(self, body: Prefill, access: Access, pictures: bool) -> None:
        """Read the files now: clients delete them as soon as they have the reply. A refusal adds nothing."""
        if self._prefills == _MOST_PREFILLS:
            raise RequestError(413, f"at most {_MOST_PREFILLS} prefills may come before a decode")
        sound = np.empty(0, np.float32)
        if body.audio_path_prefix:
            sound = media.read_sound(media.plain_file(access.path(body.audio_path_prefix)), self._longest_s)
        if self._samples + len(sound) > self._longest_s * INPUT_RATE:
            raise RequestError(413, f"at most {self._longest_s} s of sound may come before a decode")
        if body.img_path_prefix:
            path = media.plain_file(access.path(body.img_path_prefix))
            self._items += [self._pixels.take(read_picture(path))] if pictures else []
        self._items += [item for item in (sound, body.text) if len(item)]
        self._samples += len(sound)
        self._prefills += 1

    def frame(self, frame_samples: int) -> Frame:
        """Filled up with silence to whole frames, so that the decode has an answer."""
        arrays = [item for item in self._items if isinstance(item, np.ndarray)]
        silence = np.zeros(-self._samples % frame_samples if self._samples else frame_samples, np.float32)
        return Frame(
            np.concatenate([*(item for item in arrays if item.ndim == 1), silence], dtype=np.float32),
            tuple(item.astype(np.uint8, copy=False) for item in arrays if item.ndim == 3),
            text="".join(item for item in self._items if isinstance(item, str)),
        )

    def message(self) -> Message:
        return Message("user", self._items)
