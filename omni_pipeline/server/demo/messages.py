"""What a client sends, in every spelling that the Demo's backends accept."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from omni_pipeline import Frame, Message, OmniError, Options
from omni_pipeline.events import Floats, Picture
from omni_pipeline.media.recording import LONGEST_VOICE_S
from omni_pipeline.server import media
from omni_pipeline.server.intake import Intake
from omni_pipeline.server.wire import Knobs, Wire, as_parts, field_at

BLIND = "this engine has no vision, so the pictures are not used"


def _unwrap(value: object) -> object:
    if not isinstance(value, dict):
        return value
    return next((value[key] for key in ("data", "base64", "audio_base64", "url") if key in value), None)


def _slices(value: object) -> object:
    """The one limit on slices that serves a whole unit. Upstream's -1 means the default."""
    if isinstance(value, list) and all(isinstance(each, int) for each in value):
        value = max(value, default=0)
    return None if value in (-1, 0) else value


Base64 = Annotated[str, BeforeValidator(_unwrap)]
Slices = Annotated[Annotated[int, Field(ge=1, le=9)] | None, BeforeValidator(_slices)]


def _voice(text: str | None, what: str) -> Floats | None:
    return media.decode_sound(text, what, LONGEST_VOICE_S) if text else None


class InitConfig(Knobs):
    generate_audio: bool = True
    decode_mode: Literal["sampling", "greedy"] = "sampling"
    sample_rate: Literal[16000] = 16000
    listen_top_k: int | None = None


class SessionInit(Wire):
    mode: Literal["full_duplex", "turn_based"] = "full_duplex"
    system_prompt: str | None = field_at("system_prompt", "instructions")
    ref_audio: str | None = field_at("voice.ref_audio", "voice.ref_audio_base64", "ref_audio_base64")
    tts_ref_audio: str | None = field_at("voice.tts_ref_audio", "voice.tts_ref_audio_base64", "tts_ref_audio_base64")
    use_tts: bool | None = None
    config: InitConfig = InitConfig()
    transcribe: bool = False  # ours: also send what the user said, if the engine knows the words
    pace: bool = True  # ours: false for a client that drops its unplayed speech when it is told of an interruption

    def options(self) -> Options:
        settings = self.config.settings()
        if self.system_prompt:
            settings["system_prompt"] = self.system_prompt
        speech = self.use_tts if self.config.generate_audio else False
        if speech is not None:
            settings["speech"] = speech
        if self.config.decode_mode == "greedy":
            settings["sampling.temperature"] = 0
        reference = _voice(self.ref_audio, "ref_audio")
        voice = _voice(self.tts_ref_audio, "tts_ref_audio")
        return Options(settings=settings, reference=reference, voice=reference if voice is None else voice)

    def notices(self) -> list[str]:
        return ["config.listen_top_k is not supported"] if self.config.listen_top_k else []


class DuplexInput(Wire):
    audio: Base64 = field_at("audio", "audio_base64", "audio_data", default=...)
    video_frames: Annotated[list[Base64], Field(max_length=media.MOST_STEP_PICTURES)] | None = field_at(
        "video_frames", "frame_base64_list", "frames"
    )
    max_slice_nums: Slices = field_at("max_slice_nums", "hints.max_slice_nums")
    force_listen: bool | None = field_at("force_listen", "hints.force_listen")
    input_id: str | int | None = None
    response_id: str | None = None

    def frame(self, *, sees: bool) -> Frame:
        sound = media.decode_sound(self.audio, "audio", media.LONGEST_STEP_S)
        if not len(sound) and not self.force_listen:
            raise OmniError("audio is empty")
        if not sees:
            return Frame(sound)
        intake = Intake()
        pictures = [intake.picture(text, "video_frames") for text in self.video_frames or ()]
        return Frame(sound, tuple(pictures), max_slices=self.max_slice_nums)


class DemoPart(Wire):
    type: Literal["text", "audio", "image", "image_url", "video"]
    text: str = ""
    data: Base64 = field_at("data", "image_url", default="")

    def weigh(self, what: str, intake: Intake) -> None:
        """Bare samples are left out: they take less memory than the message that holds them."""
        if self.type == "video":
            intake.expect_file(self.data, what, with_pictures=True)
        elif self.type in ("image", "image_url"):
            intake.expect(pictures=1)

    def items(self, what: str, intake: Intake) -> Iterator[str | Floats | Picture | Frame]:
        if self.type == "text":
            yield self.text
        elif self.type == "audio":
            yield intake.count(media.decode_sound(self.data, what, media.LONGEST_MESSAGE_S))
        elif self.type == "video":
            yield from intake.video(self.data, what, with_pictures=True)
        else:
            yield intake.picture(self.data, what)


class DemoMessage(Wire):
    role: Literal["system", "user", "assistant"]
    content: Annotated[list[DemoPart], BeforeValidator(as_parts), Field(max_length=256)]


class GenerationKnobs(Knobs):
    max_new_tokens: int | None = Field(default=None, ge=1)
    do_sample: bool = True


class ChatInput(Wire):
    messages: list[DemoMessage] = Field(min_length=1, max_length=1024)
    streaming: bool = True
    generation: GenerationKnobs = GenerationKnobs()
    speech: bool = field_at("tts.enabled", default=False)
    voice: str | None = field_at("tts.ref_audio_data")
    max_slice_nums: Slices = field_at("image.max_slice_nums")
    enable_thinking: bool = False
    input_id: str | int | None = None
    response_id: str | None = None

    @property
    def has_pictures(self) -> bool:
        return any(part.type not in ("text", "audio") for turn in self.messages for part in turn.content)

    def read(self, base: Options, intake: Intake, *, sees: bool) -> tuple[Options, list[Message]]:
        """The whole conversation, and the options for its reply on top of the session's."""
        messages = []
        for number, turn in enumerate(self.messages):
            for part in turn.content:
                part.weigh(f"messages.{number}.content", intake)
        voice = _voice(self.voice, "tts.ref_audio_data")
        for number, turn in enumerate(self.messages):
            what = f"messages.{number}.content"
            items = [item for part in turn.content for item in part.items(what, intake)]
            messages.append(Message(turn.role, items))
            if voice is None and turn.role == "system":
                voice = next((_voice(part.data, what) for part in turn.content if part.type == "audio"), None)
        settings = {**base.settings, **self.generation.settings(), "speech": self.speech}
        if self.max_slice_nums and sees:
            settings["max_slices"] = self.max_slice_nums
        if not self.generation.do_sample:
            settings["sampling.temperature"] = 0
        chosen = base.voice if voice is None else voice
        return Options(settings=settings, reference=base.reference, voice=chosen if self.speech else None), messages
