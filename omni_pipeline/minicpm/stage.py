"""What MiniCPM-o's six stages have in common."""

from __future__ import annotations

from typing import TypeVar

from omni_pipeline.minicpm.bundle import Bundle
from omni_pipeline.minicpm.interfaces import Backend
from omni_pipeline.runtime.stage import Stage
from omni_pipeline.settings import Settings

Module = TypeVar("Module")


class ModelStage(Stage):
    def __init__(self, backend: Backend, bundle: Bundle, settings: Settings) -> None:
        self._backend, self._bundle, self._settings = backend, bundle, settings
        self._module: object = None

    def close(self) -> None:
        if close := getattr(self._module, "close", None):
            close()

    def _own(self, module: Module) -> Module:
        """A module that holds native memory has a `close`, which must run on this stage's thread."""
        self._module = module
        return module
