"""The conversation: its messages, as the client sees them and as the model gets them."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import soxr
from pydantic import Field

from omni_pipeline import Engine, Message, OmniError
from omni_pipeline.events import INPUT_RATE, Floats, Picture
from omni_pipeline.media.length import check_length
from omni_pipeline.server.intake import Intake
from omni_pipeline.server.media import LONGEST_MESSAGE_S
from omni_pipeline.server.openai.common import PCM_RATE, read_image, read_pcm
from omni_pipeline.server.wire import Json, Wire, new_id

Role = Literal["system", "user", "assistant"]

_MOST_ITEMS = 1024  # beyond this many, or this much, the oldest leave; no context holds so much
_MOST_BYTES = 2**30
_SPOKEN_BYTES_PER_S = 15  # of UTF-8, which is about right for both English and Chinese


@dataclass
class Content:
    type: str
    text: str | None = None  # for sound, its transcript, which then stands in for it
    array: Floats | Picture | None = None

    def describe(self) -> Json:
        if self.type == "input_image":
            return {"type": self.type}
        key = "transcript" if self.type.endswith("audio") else "text"
        return {"type": self.type, key: self.text}


@dataclass(eq=False)
class Item:
    role: Role
    content: list[Content]
    id: str = field(default_factory=lambda: new_id("item"))
    status: Literal["in_progress", "completed", "incomplete"] = "completed"
    samples: int = 0  # of the assistant's speech

    def describe(self) -> Json:
        about = {"id": self.id, "object": "realtime.item", "type": "message", "role": self.role}
        return about | {"status": self.status, "content": [each.describe() for each in self.content]}

    def message(self) -> Message:
        parts = [(each.text or "") if each.array is None else each.array for each in self.content]
        return Message(self.role, [part for part in parts if len(part)])

    def size(self) -> int:
        return sum(len(each.text or "") if each.array is None else each.array.nbytes for each in self.content)

    def truncate(self, ms: int) -> None:
        """Keep the words that were heard in `ms`, taking speech to be even."""
        if [each.type for each in self.content] != ["output_audio"]:
            raise OmniError(f"{self.id} is not a spoken reply, so it cannot be truncated")
        length_ms = math.ceil(self.samples * 1000 / PCM_RATE)
        if ms > length_ms:
            raise OmniError(f"audio_end_ms is {ms}, but {self.id} has {length_ms} ms of audio")
        text = self.content[0].text or ""
        data = text.encode()
        heard = len(data) * ms // max(length_ms, 1)
        if self.status != "completed":  # its text may run far ahead of its speech
            heard = min(heard, _SPOKEN_BYTES_PER_S * ms // 1000)
        kept = data[:heard].decode(errors="ignore")
        if re.match(r"[A-Za-z0-9']", text[len(kept) :]):
            kept = re.sub(r"[A-Za-z0-9']+$", "", kept)
        self.content[0].text = kept.rstrip()
        self.samples = ms * PCM_RATE // 1000


class NewContent(Wire):
    type: Literal["input_text", "output_text", "input_audio", "input_image"]
    text: str = ""
    audio: str = ""
    image_url: str = ""

    def read(self, engine: Engine, intake: Intake) -> Content:
        if self.type == "input_image":
            require(engine, "pictures")
            return Content(self.type, array=read_image(self.image_url, "image_url", intake))
        if self.type == "input_audio":
            require(engine, "sound")
            pcm = read_pcm(self.audio, "audio")
            check_length(len(pcm) / PCM_RATE, LONGEST_MESSAGE_S, "audio")
            if not len(pcm):
                raise OmniError("audio is empty")
            return Content(self.type, array=intake.count(np.asarray(soxr.resample(pcm, PCM_RATE, INPUT_RATE))))
        return Content(self.type, self.text)


class NewItem(Wire):
    type: Literal["message"]
    role: Role
    content: list[NewContent] = Field(min_length=1, max_length=256)
    id: str | None = Field(default=None, max_length=256)

    def read(self, engine: Engine, intake: Intake) -> Item:
        intake.expect(pictures=sum(each.type == "input_image" for each in self.content))
        return Item(self.role, [each.read(engine, intake) for each in self.content], self.id or new_id("item"))


class Items(list[Item]):
    def find(self, item_id: str) -> Item:
        for item in self:
            if item.id == item_id:
                return item
        raise OmniError(f"the conversation has no item {item_id}")

    def add(self, item: Item, after: str | None = None) -> None:
        if any(each.id == item.id for each in self):
            raise OmniError(f"the conversation already has an item {item.id}")
        if after is None:
            self.append(item)
        elif after == "root":
            self.insert(0, item)
        else:
            self.insert(self.index(self.find(after)) + 1, item)

    def before(self, item: Item) -> str | None:
        return self[self.index(item) - 1].id if item in self[1:] else None

    def excess(self) -> Item | None:
        return self[0] if len(self) > _MOST_ITEMS or sum(each.size() for each in self) > _MOST_BYTES else None


def require(engine: Engine, ability: str) -> None:
    """Refuse an item as it comes, since one that the engine cannot take would spoil every later response."""
    if ability not in engine.abilities:
        raise OmniError(f"this engine does not support {ability}")
