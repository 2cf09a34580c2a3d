"""What goes into a conversation and what comes out, whichever engine runs it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray

from omni_pipeline.runtime.stage import Event

Floats = NDArray[np.float32]
Picture = NDArray[np.uint8]  # [height, width, 3], RGB

INPUT_RATE = 16_000


@dataclass(frozen=True)
class Frame:
    """A stretch of input of any length, and what could be seen during it."""

    sound: Floats  # mono, 16 kHz, within -1 to 1
    pictures: tuple[Picture, ...] = ()
    force_listen: bool = False  # listen to this frame; a turn that is still open is interrupted
    text: str = ""  # what the user typed meanwhile
    max_slices: int | None = None  # for these pictures, in place of the setting


@dataclass(frozen=True)
class Tool:
    """A function that the model may call in a chat."""

    name: str
    description: str = ""
    parameters: Mapping[str, Any] = field(default_factory=dict)  # a JSON schema of its arguments


@dataclass(frozen=True, kw_only=True)
class ToolCall(Event):
    """A whole call of a tool. It is never spoken."""

    name: str
    arguments: str  # a JSON object
    turn: int = -1


@dataclass(frozen=True)
class Message:
    """A message of a turn-based chat. Sound is mono at 16 kHz, and a `Frame` is a second of video."""

    role: Literal["system", "user", "assistant", "tool"]  # those of `tool` are the calls' results, in order
    content: str | Sequence[str | Floats | Picture | Frame]
    calls: Sequence[ToolCall] = ()  # that the assistant made after its content


@dataclass(frozen=True, kw_only=True)
class Decision(Event):
    """The model's answer to one frame. `idle` is a decision to speak with nothing to say."""

    state: Literal["listen", "speak", "idle"]
    text: str = ""
    turn: int = -1  # the spoken turn, counted from 0
    positions: int = 0  # in the LLM's context afterwards
    ends_turn: bool = False  # these are the turn's last words


@dataclass(frozen=True, kw_only=True)
class Heard(Event):
    """What the user said before this turn, from an engine that knows the words."""

    text: str
    turn: int


@dataclass(frozen=True, kw_only=True)
class Speech(Event):
    """The next piece of a spoken turn."""

    perishable: ClassVar[bool] = True

    samples: Floats  # mono, within -1 to 1
    rate: int
    turn: int
    final: bool  # the turn's last piece

    def _playback(self) -> tuple[float, bool]:
        return 1000 * len(self.samples) / self.rate, not self.final


@dataclass(frozen=True, kw_only=True)
class Dropped(Event):
    """A live frame lost its pictures, or all of itself, because the host is too slow."""

    pictures: int
    samples: int  # of sound. If any were lost, the frame gets no Decision


@dataclass(frozen=True, kw_only=True)
class Text(Event):
    """The next piece of a chat's reply, in whole characters."""

    text: str
    turn: int
    thought: bool = False
    final: bool = False  # the LLM has finished; speech may still follow


@dataclass(frozen=True, kw_only=True)
class Finished(Event):
    """The last event of a chat's reply, after all its text and speech."""

    turn: int
    reason: Literal["stop", "length", "interrupted"]
    prompt_tokens: int  # the whole history, with a token for each embedding of sound and pictures
    cached_tokens: int  # those of them that did not have to be fed
    reply_tokens: int
    thought_tokens: int  # those of them that came before the answer
