"""What a stage is, and what it may yield."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar

from omni_pipeline.runtime.placement import Placement


@dataclass(frozen=True, kw_only=True)
class Event:
    """Something for the conversation's owner. The runtime fills in the frame and the time."""

    perishable: ClassVar[bool] = False  # an interruption discards it if it has not been taken yet

    frame: int = 0  # the input that caused it, counted from 1
    time_ms: float = 0.0
    overtaken: bool = False  # an interruption came while it was being made, so no speech will follow from it


@dataclass(frozen=True, kw_only=True)
class Interrupted(Event):
    """Speech was cut off: stop playing. No speech from before this event follows it."""

    # From an engine that keeps track of playback: the turn that was cut, and how much of it had been played.
    turn: int = -1
    heard_samples: int | None = None


@dataclass(frozen=True)
class Lap:
    """Ends a span of compute time under this name, and gives the runtime a chance to stop the stage."""

    name: str


class Drain:
    """Makes a stage wait until the stages after it are idle. The time counts as blocked."""


class Stage:
    """One step of a pipeline. Every method runs on the stage's own thread, after it has been pinned.

    `process` and `finish` yield any number of: a `Lap`; a `Drain`; an `Event`, which goes to the owner
    (`Interrupted` also raises the epoch); or anything else, which goes to the next stage.
    """

    def open(self, placement: Placement) -> None:
        """Bind the device and load the weights."""

    def warm_up(self) -> None:
        """Run once on made-up input. Every stage is open by then, and `reset` follows."""

    def reset(self) -> None:
        """Forget the conversation."""

    def process(self, *inputs: Any) -> Iterator[object]:
        """Work on one item from each source."""
        raise NotImplementedError

    def interrupt(self) -> None:
        """Speech was cut off since the last call to `process`, or during it."""

    def finish(self) -> Iterator[object]:
        """The input has ended: give up whatever is held back."""
        return iter(())

    def close(self) -> None:
        """Free what `open` took, even if it failed half-way."""


@dataclass(frozen=True)
class Node:
    """A stage's place in a pipeline. A stage feeds at most one other."""

    name: str
    stage: Stage
    sources: tuple[str, ...] = ()  # none: it gets the frames
    queue: int = 4
    placement: Placement = field(default_factory=Placement)
    perishable: bool = False  # its input is speech in the making, which an interruption discards
