"""An item that a client sends. One that the engine cannot take is refused now, or it would spoil every response."""

from __future__ import annotations

from typing import Literal

import numpy as np
import soxr
from pydantic import Field

from omni_pipeline import Engine, OmniError
from omni_pipeline.events import INPUT_RATE
from omni_pipeline.media.length import check_length
from omni_pipeline.server.intake import Intake
from omni_pipeline.server.media import LONGEST_MESSAGE_S
from omni_pipeline.server.openai.common import data_url, require
from omni_pipeline.server.openai.errors import blaming, missing
from omni_pipeline.server.openai.realtime.items import Content, Item, Role
from omni_pipeline.server.openai.sound import RATES, Bare, read_bare
from omni_pipeline.server.wire import Wire, new_id


class NewContent(Wire):
    """`text` and `audio` are the beta's names for the assistant's parts."""

    type: Literal["input_text", "output_text", "text", "input_audio", "output_audio", "audio", "input_image"]
    text: str | None = None
    audio: str = ""
    transcript: str | None = None
    image_url: str = ""

    def read(self, where: str, engine: Engine, intake: Intake, kind: Bare) -> Content:
        if self.type == "input_image":
            require(engine, "pictures", "item.content")
            with blaming(f"{where}.image_url"):
                return Content(self.type, array=intake.picture(data_url(self.image_url, "image_url"), "image_url"))
        if self.type in ("output_audio", "audio"):
            return Content("output_audio", self.transcript or "")
        if self.type != "input_audio":
            if self.text is None:
                raise missing(f"{where}.text")
            return Content("output_text" if self.type == "text" else self.type, self.text)
        if self.transcript is not None and not self.audio:  # as a retrieved item has it
            return Content(self.type, self.transcript)
        require(engine, "sound", "item.content")
        with blaming(f"{where}.audio"):
            samples = read_bare(self.audio, kind, "audio")
            check_length(len(samples) / RATES[kind], LONGEST_MESSAGE_S, "audio")
            if not len(samples):
                raise OmniError("audio is empty")
            sound = intake.count(np.asarray(soxr.resample(samples, RATES[kind], INPUT_RATE)))
        return Content(self.type, self.transcript, sound)


class NewItem(Wire):
    type: Literal["message", "function_call", "function_call_output", "item_reference"]
    id: str | None = Field(default=None, max_length=256)
    role: Role | None = None
    content: list[NewContent] | None = Field(default=None, max_length=256)
    call_id: str | None = Field(default=None, max_length=256)
    name: str | None = None
    arguments: str = "{}"
    output: str | None = None

    def read(self, where: str, engine: Engine, intake: Intake, kind: Bare) -> Item:
        item_id = self.id or new_id("item")
        if self.type == "function_call":
            if self.name is None:
                raise missing(f"{where}.name")
            content, call_id = [Content("text", self.arguments)], self.call_id or new_id("call")
            return Item("assistant", content, item_id, type=self.type, call_id=call_id, name=self.name)
        if self.type == "function_call_output":
            if self.call_id is None or self.output is None:
                raise missing(f"{where}.{'call_id' if self.call_id is None else 'output'}")
            return Item("user", [Content("text", self.output)], item_id, type=self.type, call_id=self.call_id)
        if self.role is None or self.content is None:
            raise missing(f"{where}.{'role' if self.role is None else 'content'}")
        intake.expect(pictures=sum(each.type == "input_image" for each in self.content))
        content = [each.read(f"{where}.content.{at}", engine, intake, kind) for at, each in enumerate(self.content)]
        return Item(self.role, content, item_id)
