"""The bodies of the routes, and what they add up to: a conversation's set-up, and the input of one decode."""

from __future__ import annotations

import time
from copy import copy
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import Field

from omni_pipeline import Frame, Message, Options
from omni_pipeline.events import INPUT_RATE, Floats, Picture
from omni_pipeline.media.recording import read_voice
from omni_pipeline.server import media
from omni_pipeline.server.access import Access, is_client_voice
from omni_pipeline.server.errors import RequestError
from omni_pipeline.server.intake import Intake
from omni_pipeline.server.wire import Knobs, Wire

# What stands on the other side of the reference voice when a client sends only one half of the prompt.
_BEFORE = "<|im_start|>system\nStreaming Duplex Conversation! You are a helpful assistant.\n<|audio_start|>"
_AFTER = "<|audio_end|><|im_end|>\n"
_MOST_PREFILLS = 256


class SessionConfig(Knobs):
    media_type: Literal[1, 2] | None = None
    msg_type: Literal[1, 2] | None = None
    duplex_mode: bool | None = None
    use_tts: bool | None = None
    voice_clone_prompt: str | None = None
    assistant_prompt: str | None = None
    voice_audio: str | None = None

    @property
    def starts_session(self) -> bool:
        fields = (self.duplex_mode, self.voice_clone_prompt, self.assistant_prompt, self.voice_audio)
        return any(value is not None for value in fields)


class OmniInit(SessionConfig):
    output_dir: str = "./tools/omni/output"


class Prefill(Wire):
    audio_path_prefix: str
    cnt: int = Field(ge=0, lt=2**31)
    img_path_prefix: str = ""
    max_slice_nums: int = Field(default=-1, le=9)
    text: str = ""


class Decode(Knobs):
    stream: bool = True
    round_idx: int = Field(default=-1, ge=-1, lt=2**31)


class Reset(Wire):
    duplex_mode: bool | None = None


@dataclass(frozen=True)
class Setup:
    duplex: bool = False
    pictures: bool = True
    settings: dict[str, object] = field(default_factory=dict)
    prompt: tuple[str, str] | None = None
    voice_name: str = ""
    voice: Floats | None = None
    notices: tuple[str, ...] = ()

    def changed(self, body: SessionConfig, access: Access) -> Setup:
        """This with a request applied. It reads the voice, which the client may delete once it has our reply."""
        duplex = self.duplex if body.duplex_mode is None else body.duplex_mode
        prompt = self.prompt if duplex == self.duplex else None
        if body.voice_clone_prompt or body.assistant_prompt:
            before, after = prompt or (_BEFORE, _AFTER)
            prompt = body.voice_clone_prompt or before, body.assistant_prompt or after
        media_type = body.msg_type or body.media_type
        pictures = media_type == 2 if media_type else self.pictures
        settings = self.settings | body.settings()
        if body.use_tts is not None:
            settings["speech"] = body.use_tts
        setup = replace(self, duplex=duplex, prompt=prompt, pictures=pictures, settings=settings)
        return setup._with_voice(body.voice_audio, access) if body.voice_audio else setup

    def options(self) -> Options:
        settings = self.settings | {"sampling.spare_code": True}  # the judge voids a frame that drew only 25 codes
        return Options(settings=settings, raw_prompt=self.prompt, reference=self.voice, voice=self.voice)

    def _with_voice(self, name: str, access: Access) -> Setup:
        path = access.path(name, voice=True)
        if is_client_voice(path) and not Path(name).is_absolute() and not path.exists():
            # Comni's default is relative to its own folder, and it starts the server in another.
            notice = f"{name} is not in the server's working directory, so the server's own voice is used"
            return replace(self, voice_name=name, voice=None, notices=(notice,))
        return replace(self, voice_name=name, voice=read_voice(media.plain_file(path)), notices=())


@dataclass(frozen=True)
class Reading:
    """What became of an input's files of one kind."""

    named: int = 0
    used: int = 0
    ms: float = 0.0  # to read and decode them, which llama-omni-server counts as its encoder's time

    def with_file(self, began: float, *, used: bool = True) -> Reading:
        return Reading(self.named + 1, self.used + used, self.ms + 1000 * (time.perf_counter() - began))


class Unit:
    """Prefills joined into one input, which has the first one's number."""

    def __init__(self, cnt: int, *, duplex: bool) -> None:
        self.cnt = cnt
        self.settings: dict[str, object] = {}  # which hold from its decode on
        self.sounds = Reading()
        self.pictures = Reading()
        self._longest_s = media.LONGEST_STEP_S if duplex else media.LONGEST_MESSAGE_S
        self._items: list[str | Floats | Picture] = []
        self._intake = Intake()
        self._prefills = self._samples = 0

    def joined(self, body: Prefill, access: Access, *, sees: bool) -> Unit:
        """A copy with this prefill added. Its files are read now: clients delete them once they have the reply."""
        unit = copy(self)
        unit.settings = dict(self.settings)
        unit._items = list(self._items)
        unit._intake = copy(self._intake)
        unit._add(body, access, sees=sees)
        return unit

    def _add(self, body: Prefill, access: Access, *, sees: bool) -> None:
        if self._prefills == _MOST_PREFILLS:
            raise RequestError(413, f"at most {_MOST_PREFILLS} prefills may come before a decode")
        sound = np.empty(0, np.float32)
        if body.audio_path_prefix:
            began = time.perf_counter()
            sound = media.read_sound(media.plain_file(access.path(body.audio_path_prefix)), self._longest_s)
            self.sounds = self.sounds.with_file(began)
        if self._samples + len(sound) > self._longest_s * INPUT_RATE:
            raise RequestError(413, f"at most {self._longest_s} s of sound may come before a decode")
        if body.img_path_prefix:
            began = time.perf_counter()
            path = media.plain_file(access.path(body.img_path_prefix))
            if sees:
                self._items.append(self._intake.picture_at(path))
            self.pictures = self.pictures.with_file(began, used=sees)
        self._items += [item for item in (sound, body.text) if len(item)]
        if body.max_slice_nums > 0:
            self.settings["max_slices"] = body.max_slice_nums
        self._samples += len(sound)
        self._prefills += 1

    def frame(self, frame_samples: int) -> Frame:
        """The input, filled up with silence to whole frames, so that the decode has an answer."""
        arrays = [item for item in self._items if isinstance(item, np.ndarray)]
        silence = np.zeros(-self._samples % frame_samples if self._samples else frame_samples, np.float32)
        return Frame(
            np.concatenate([*(item for item in arrays if item.ndim == 1), silence], dtype=np.float32),
            tuple(item.astype(np.uint8, copy=False) for item in arrays if item.ndim == 3),
            text="".join(item for item in self._items if isinstance(item, str)),
        )

    def message(self) -> Message:
        return Message("user", self._items)
