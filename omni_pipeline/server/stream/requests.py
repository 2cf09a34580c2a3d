"""The bodies of the routes, and the set-up of a conversation that they add up to."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from pydantic import Field

from omni_pipeline import Options
from omni_pipeline.events import Floats
from omni_pipeline.media.recording import read_voice
from omni_pipeline.server.access import Access, is_client_voice
from omni_pipeline.server.choices import Knobs
from omni_pipeline.server.errors import Wire
from omni_pipeline.server.media import plain_file

# What stands on the other side of the reference voice when a client sends only one half of the prompt.
_BEFORE = "<|im_start|>system\nStreaming Duplex Conversation! You are a helpful assistant.\n<|audio_start|>"
_AFTER = "<|audio_end|><|im_end|>\n"


class Update(Knobs):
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


class Init(Update):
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


class Break(Wire):
    reason: str = ""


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

    def changed(self, body: Update, access: Access) -> Setup:
        """Reads the voice, which the client may delete as soon as it has our reply."""
        duplex = self.duplex if body.duplex_mode is None else body.duplex_mode
        prompt = self.prompt if duplex == self.duplex else None
        if body.voice_clone_prompt or body.assistant_prompt:
            before, after = prompt or (_BEFORE, _AFTER)
            prompt = body.voice_clone_prompt or before, body.assistant_prompt or after
        media = body.msg_type or body.media_type
        speech = {} if body.use_tts is None else {"speech": body.use_tts}
        setup = replace(
            self,
            duplex=duplex,
            prompt=prompt,
            pictures=media == 2 if media else self.pictures,
            settings=self.settings | body.settings() | speech,
        )
        return setup._with_voice(body.voice_audio, access) if body.voice_audio else setup

    def options(self) -> Options:
        return Options(settings=self.settings, raw_prompt=self.prompt, reference=self.voice, voice=self.voice)

    def _with_voice(self, name: str, access: Access) -> Setup:
        path = access.path(name, voice=True)
        if is_client_voice(path) and not Path(name).is_absolute() and not path.exists():
            # Comni's default is relative to its own folder, and it starts the server in another.
            notice = f"{name} is not in the server's working directory, so the server's own voice is used"
            return replace(self, voice_name=name, voice=None, notices=(notice,))
        return replace(self, voice_name=name, voice=read_voice(plain_file(path)), notices=())
