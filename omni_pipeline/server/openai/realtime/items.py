"""The conversation's items, as the client sees them."""

from __future__ import annotations

import asyncio
import math
import re
from dataclasses import dataclass, field
from typing import Literal

from omni_pipeline.events import Floats, Picture
from omni_pipeline.server.openai.errors import ApiError
from omni_pipeline.server.openai.sound import PCM_RATE
from omni_pipeline.server.wire import Json, new_id

Role = Literal["system", "user", "assistant"]
Kind = Literal["message", "function_call", "function_call_output"]

_MOST_ITEMS = 1024  # beyond this many, or this much, the oldest leave; no context holds so much
_MOST_BYTES = 2**30
_SPOKEN_BYTES_PER_S = 15  # of UTF-8, which is about right for both English and Chinese


@dataclass
class Content:
    type: str
    text: str | None = None  # for sound, its transcript
    array: Floats | Picture | None = None  # what the model gets, unless that is the text
    transcribed: asyncio.Event | None = None  # set when a transcript that is on its way has come, or failed

    def describe(self) -> Json:
        if self.type == "input_image":
            return {"type": self.type}
        key = "transcript" if self.type.endswith("audio") else "text"
        return {"type": self.type, key: self.text}


@dataclass(eq=False)
class Item:
    """A message, or else a call or its result, whose arguments or output is the one text of `content`."""

    role: Role
    content: list[Content]
    id: str = field(default_factory=lambda: new_id("item"))
    status: Literal["in_progress", "completed", "incomplete"] = "completed"
    samples: int = 0  # of the assistant's speech
    type: Kind = "message"
    call_id: str = ""
    name: str = ""  # of the function

    @property
    def text(self) -> str:
        return " ".join(each.text for each in self.content if each.text)

    @property
    def is_camera_frame(self) -> bool:
        return {each.type for each in self.content} == {"input_image"}

    def describe(self) -> Json:
        about = {"id": self.id, "object": "realtime.item", "type": self.type, "status": self.status}
        if self.type == "function_call":
            return about | {"call_id": self.call_id, "name": self.name, "arguments": self.text}
        if self.type == "function_call_output":
            return about | {"call_id": self.call_id, "output": self.text}
        return about | {"role": self.role, "content": [each.describe() for each in self.content]}

    def size(self) -> int:
        return sum(len(each.text or "") if each.array is None else each.array.nbytes for each in self.content)

    def truncate(self, ms: int) -> None:
        """Keep the words that were heard in `ms`, taking speech to be even."""
        if [each.type for each in self.content] != ["output_audio"]:
            raise ApiError(f"{self.id} is not a spoken reply, so it cannot be truncated", "unsupported_content_type")
        length_ms = math.ceil(self.samples * 1000 / PCM_RATE)
        if ms > length_ms:
            message = f"audio_end_ms is {ms}, but {self.id} has {length_ms} ms of audio"
            raise ApiError(message, "invalid_value", "audio_end_ms")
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


class Items(list[Item]):
    def __init__(self) -> None:
        super().__init__()
        self.id = new_id("conv")

    def find(self, item_id: str, code: str, param: str | None = None) -> Item:
        for item in self:
            if item.id == item_id:
                return item
        raise ApiError(f"the conversation has no item {item_id}", code, param)

    def add(self, item: Item, after: str | None = None) -> None:
        if any(each.id == item.id for each in self):
            raise ApiError(f"the conversation already has an item {item.id}", "item_create_duplicate_item_id")
        if after is None:
            self.append(item)
        elif after == "root":
            self.insert(0, item)
        else:
            previous = self.find(after, "item_create_invalid_previous_item_id", "previous_item_id")
            self.insert(self.index(previous) + 1, item)

    def before(self, item: Item) -> str | None:
        return self[self.index(item) - 1].id if item in self[1:] else None

    def excess(self) -> Item | None:
        return self[0] if len(self) > _MOST_ITEMS or sum(each.size() for each in self) > _MOST_BYTES else None
