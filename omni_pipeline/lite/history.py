"""A history that can pass from `lite`'s text model to the one that sees, and can go on with a reply."""

from __future__ import annotations

from typing import NamedTuple

from omni_pipeline.inputs import Request
from omni_pipeline.llm.decoder import Position
from omni_pipeline.llm.history import History
from omni_pipeline.llm.layout import Layout
from omni_pipeline.llm.prefix import PrefixCache


class Reader(NamedTuple):
    """One language model, as one conversation uses it."""

    cache: PrefixCache
    layout: Layout


class LiteHistory(History):
    def __init__(self, text: Reader, seeing: Reader | None) -> None:
        super().__init__(*text)
        self.reader = text
        self.lead = ""  # what the next reply is made to begin with
        self._seeing = seeing

    @property
    def sees(self) -> bool:
        return self.reader is self._seeing

    def open_eyes(self) -> None:
        """From now on the model that sees answers. It reads the history from its start."""
        assert self._seeing, "an engine without vision refuses pictures"
        self.reader = self._seeing
        self._cache, self._layout = self._seeing

    def _prompt(self, request: Request) -> list[Position]:
        return [*super()._prompt(request), *self._layout.markup(self.lead)]
