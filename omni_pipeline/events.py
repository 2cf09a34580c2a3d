"""What goes into a conversation and what comes out, whichever engine runs it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, Literal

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


@dataclass(frozen=True, kw_only=True)
class Decision(Event):
    """The model's answer to one frame. `idle` is a decision to speak with nothing to say."""

    state: Literal["listen", "speak", "idle"]
    text: str = ""
    turn: int = -1  # the spoken turn, counted from 0
    positions: int = 0  # in the LLM's context afterwards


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
