"""What a client sends, in every spelling that the Demo's backends accept."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import AliasChoices, AliasPath, BeforeValidator, Field

from omni_pipeline import Frame, Message, Options, Recording
from omni_pipeline.errors import OmniError
from omni_pipeline.events import Floats, Picture
from omni_pipeline.media.recording import LONGEST_VOICE_S
from omni_pipeline.media.sound import check_length
from omni_pipeline.server import media
from omni_pipeline.server.choices import Knobs
from omni_pipeline.server.errors import Wire

BLIND = "this engine has no vision, so the pictures are not used"


def _any_of(*names: str, **field: Any) -> Any:
    return Field(validation_alias=AliasChoices(*(AliasPath(*name.split(".")) for name in names)), **field)


def _unwrap(value: object) -> object:
    keys = ("data", "base64", "audio_base64", "url")
    return next((value[key] for key in keys if key in value), None) if isinstance(value, dict) else value


def _slices(value: object) -> object:
    """One number serves a whole unit. Upstream's -1 means the default."""
    if isinstance(value, list) and all(isinstance(each, int) for each in value):
        value = max(value, default=None)
    return None if value in (-1, 0) else value


Base64 = Annotated[str, BeforeValidator(_unwrap)]
Slices = Annotated[Annotated[int, Field(ge=1, le=9)] | None, BeforeValidator(_slices)]


def _voice(text: str | None, what: str) -> Floats | None:
    return media.decode_sound(text, what, LONGEST_VOICE_S) if text else None


class Config(Knobs):
    generate_audio: bool = True
    decode_mode: Literal["sampling", "greedy"] = "sampling"
    sample_rate: Literal[16000] = 16000
    listen_top_k: int | None = None


class Init(Wire):
    mode: Literal["full_duplex", "turn_based"] = "full_duplex"
    system_prompt: str | None = _any_of("system_prompt", "instructions", default=None)
    ref_audio: str | None = _any_of("voice.ref_audio", "voice.ref_audio_base64", "ref_audio_base64", default=None)
    tts_ref_audio: str | None = _any_of(
        "voice.tts_ref_audio", "voice.tts_ref_audio_base64", "tts_ref_audio_base64", default=None
    )
    use_tts: bool | None = None
    config: Config | None = None
    transcribe: bool = False  # ours: also send what the user said, if the engine knows the words

    def options(self) -> Options:
        config = self.config or Config()
        chosen = {
            "system_prompt": self.system_prompt or None,
            "speech": self.use_tts if config.generate_audio else False,
            "sampling.temperature": 0 if config.decode_mode == "greedy" else None,
        }
        settings = config.settings() | {name: value for name, value in chosen.items() if value is not None}
        reference, voice = _voice(self.ref_audio, "ref_audio"), _voice(self.tts_ref_audio, "tts_ref_audio")
        return Options(settings=settings, reference=reference, voice=reference if voice is None else voice)

    def notices(self) -> list[str]:
        return ["config.listen_top_k is not supported"] if self.config and self.config.listen_top_k else []


class Step(Wire):
    audio: Base64 = _any_of("audio", "audio_base64", "audio_data")
    video_frames: Annotated[list[Base64], Field(max_length=media.MOST_STEP_PICTURES)] | None = _any_of(
        "video_frames", "frame_base64_list", "frames", default=None
    )
    max_slice_nums: Slices = _any_of("max_slice_nums", "hints.max_slice_nums", default=None)
    force_listen: bool | None = _any_of("force_listen", "hints.force_listen", default=None)
    input_id: str | int | None = None
    response_id: str | None = None

    def frame(self, sees: bool) -> Frame:
        sound, budget = media.decode_sound(self.audio, "audio", media.LONGEST_STEP_S), media.PixelBudget()
        if not len(sound) and not self.force_listen:
            raise OmniError("audio is empty")
        pictures = [budget.take(media.decode_picture(text, "video_frames")) for text in self.video_frames or () if sees]
        return Frame(sound, tuple(pictures), max_slices=self.max_slice_nums if sees else None)


class Part(Wire):
    type: Literal["text", "audio", "image", "image_url", "video"]
    text: str = ""
    data: Base64 = _any_of("data", "image_url", default="")

    def items(self, what: str, sees: bool, budget: media.PixelBudget) -> Iterator[str | Floats | Picture | Frame]:
        if self.type == "text":
            yield self.text
        elif self.type == "audio":
            yield media.decode_sound(self.data, what, media.LONGEST_MESSAGE_S)
        elif self.type == "video":
            with media.uploaded(self.data, what) as path:
                video = Recording(path, pictures=sees)
                check_length(video.seconds, media.LONGEST_MESSAGE_S, what)
                frames = [Frame(each.sound, tuple(map(budget.take, each.pictures))) for each in video]
            yield from frames if sees else [np.concatenate([each.sound for each in frames])]
        elif sees:
            yield budget.take(media.decode_picture(self.data, what))


def _parts(value: object) -> object:
    return [{"type": "text", "text": value}] if isinstance(value, str) else value


class Turn(Wire):
    role: Literal["system", "user", "assistant"]
    content: Annotated[list[Part], BeforeValidator(_parts), Field(max_length=256)]


class Generation(Knobs):
    max_new_tokens: int | None = Field(default=None, ge=1)
    do_sample: bool = True


class Question(Wire):
    messages: list[Turn] = Field(min_length=1, max_length=1024)
    streaming: bool = True
    generation: Generation = Generation()
    speech: bool = _any_of("tts.enabled", default=False)
    voice: str | None = _any_of("tts.ref_audio_data", default=None)
    max_slice_nums: Slices = _any_of("image.max_slice_nums", default=None)
    enable_thinking: bool = False
    input_id: str | int | None = None
    response_id: str | None = None

    @property
    def has_pictures(self) -> bool:
        return any(part.type not in ("text", "audio") for turn in self.messages for part in turn.content)

    def read(self, base: Options, sees: bool) -> tuple[Options, list[Message]]:
        """The whole conversation, and the options for its reply on top of the session's."""
        messages, budget = [], media.PixelBudget()
        voice = _voice(self.voice, "tts.ref_audio_data")
        for number, turn in enumerate(self.messages):
            what = f"messages.{number}.content"
            items = [item for part in turn.content for item in part.items(what, sees, budget)]
            messages.append(Message(turn.role, items))
            if voice is None and turn.role == "system":
                voice = next((_voice(part.data, what) for part in turn.content if part.type == "audio"), None)
        settings = {**base.settings, **self.generation.settings(), "speech": self.speech}
        settings |= {"max_slices": self.max_slice_nums} if self.max_slice_nums and sees else {}
        settings |= {} if self.generation.do_sample else {"sampling.temperature": 0}
        voices = (base.voice if voice is None else voice) if self.speech else None
        return Options(settings=settings, reference=base.reference, voice=voices), messages
