"""What a duplex conversation and a turn-based chat share."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import Self

from omni_pipeline.errors import OmniError
from omni_pipeline.inputs import Opening
from omni_pipeline.recipes.recipe import Recipe
from omni_pipeline.runtime.run import Run
from omni_pipeline.runtime.stage import Event
from omni_pipeline.runtime.timeline import Observer
from omni_pipeline.settings import Settings
from omni_pipeline.settings.changes import changed


class Session:
    """A conversation or a chat. Every queue is bounded, so give input on one thread and read `events` on another.

    `interrupt` and `close` may come from any thread. `notices` lists what was asked for and is not used.
    """

    _CHANGEABLE: Collection[str]

    def __init__(self, engine: object, run: Run, recipe: Recipe, opening: Opening, observer: Observer | None) -> None:
        self.notices = list(opening.notices)
        self._engine = engine  # which closes itself once nothing refers to it
        self._run = run
        self._recipe = recipe
        self._observer = observer
        self._settings = opening.settings

    def events(self) -> Iterator[Event]:
        """Every event until the end. A failure raises `OmniError`: a `ContextError`, if the input did not fit."""
        yield from self._run.events()

    def change(self, settings: Mapping[str, object]) -> None:
        """Use other settings, by dotted name, for the input from now on. The context is kept."""
        chosen = self._changed(settings)
        if chosen.speech and "speech" not in self._recipe.abilities:
            raise OmniError(f"this {self._recipe.name} engine was opened without speech")
        self._settings = chosen

    def interrupt(self) -> None:
        """Stop answering the input given so far, and discard the speech that has not been read yet."""
        self._run.interrupt()

    def queue_fill(self) -> dict[str, int]:
        """For each stage, the items that wait for it or that it is working on."""
        return self._run.fill()

    def close(self) -> None:
        """Stop now, without draining."""
        self._run.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _changed(self, settings: Mapping[str, object]) -> Settings:
        return changed(self._settings, settings, self._CHANGEABLE)

    def _require(self, ability: str) -> None:
        if ability not in self._recipe.abilities:
            raise OmniError(f"this {self._recipe.name} engine does not support {ability}")

    def _require_room(self, item: object) -> None:
        positions = 0
        for node in self._recipe.nodes:
            positions = self._run.stages[node.name].count_positions(item, positions)

    def _start_clock(self) -> None:
        if not self._run.inputs:
            self._run.timeline.start(self._observer)

    def _count_input(self, due_ms: float) -> Callable[[], bool]:
        """Return the test of whether this input has been interrupted."""
        number = self._run.count_input()
        timeline = self._run.timeline
        timeline.record("input", "wait", number, min(due_ms, timeline.now()))  # a close cuts the wait for it short
        return partial(self._run.is_cut, number)
