"""Modules, which hold weights; stages, which hold one conversation; and what a stage may yield."""

from __future__ import annotations

from collections.abc import Callable, Iterator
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

    def _playback(self) -> tuple[float, bool] | None:
        """If it is played to a listener: for how many milliseconds, and whether more must follow without a gap."""
        return None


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
    count: int = 0  # for the span


class Drain:
    """Makes a stage wait until the stages after it are idle. The time counts as blocked."""


class Stage:
    """One conversation's use of a module. It is made, and runs, on that module's thread.

    `process` and `finish` yield any number of: a `Call`; a `Lap`; a `Drain`; an `Event`, which goes to the owner
    (`Interrupted` also cuts off the earlier inputs); or anything else, which goes to the next stage.
    """

    def process(self, *inputs: Any) -> Iterator[object]:
        """Work on one item from each source."""
        raise NotImplementedError

    def finish(self) -> Iterator[object]:
        """The input has ended: give up whatever is held back."""
        return iter(())

    def count_positions(self, item: Any, before: int) -> int:
        """The context that an input would take, with that of the earlier stages. Any thread may ask, at any time.

        The stage that has the context raises `ContextError` if the input could never fit it.
        """
        return before

    def prompt_positions(self) -> int:
        """The context that a duplex conversation's opening took in this stage."""
        return 0

    def reply_open(self) -> bool:
        """Whether more input would finish a reply. It is asked while the stage is idle."""
        return False


class Module:
    """One network's weights, with a cache in each seat. It is made, used and closed on one pinned thread."""

    def warm_up(self) -> None:
        """Run once on made-up input. Every module has loaded by then."""

    def new_stage(self, opening: Any, seat: int) -> Stage:
        """A stage for the conversation that `opening` begins. It must not depend on who had the seat before."""
        raise NotImplementedError

    def close(self) -> None:
        """Free what the garbage collector cannot."""


@dataclass(frozen=True)
class Node:
    """A module's place in a pipeline. Its stages feed at most one other node."""

    name: str
    load: Callable[[Placement], Module]
    sources: tuple[str, ...] = ()  # none: it gets the frames
    queue: int = 4
    placement: Placement = field(default_factory=Placement)
    perishable: bool = False  # it makes speech: an interruption discards its input, and its stage is made anew
