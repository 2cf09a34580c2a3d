"""A loaded model, ready to hold as many conversations as it has seats."""

from __future__ import annotations

import os
import sys
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from threadpoolctl import ThreadpoolController

from omni_pipeline.devices.ascend.fallback import refuse_cpu_fallback
from omni_pipeline.engine.chat import Chat
from omni_pipeline.engine.conversation import Conversation
from omni_pipeline.engine.options import Options
from omni_pipeline.errors import OmniError
from omni_pipeline.events import Floats
from omni_pipeline.inputs import Opening
from omni_pipeline.recipes import find_model
from omni_pipeline.recipes.recipe import Recipe
from omni_pipeline.runtime.pipeline import Pipeline
from omni_pipeline.runtime.run import Run
from omni_pipeline.runtime.timeline import Observer, Timeline
from omni_pipeline.settings import Settings
from omni_pipeline.settings.changes import changed, with_chat_defaults
from omni_pipeline.weights.gguf_file import GgufFile

_SWITCH_INTERVAL_S = 1e-4
# How long work may wait for other conversations', while no listener is waiting for the rest of a turn.
_DUPLEX_PATIENCE_MS, _CHAT_PATIENCE_MS = 500, 3000


class Engine:
    """Made by `open_engine`. Any thread may use it. Close it, or use it in a `with` block."""

    def __init__(self, recipe: Recipe, settings: Settings, progress: Callable[[str], None] = lambda _: None) -> None:
        self.settings = settings
        self.abilities = recipe.abilities
        self._recipe = recipe
        self._pipeline = Pipeline(recipe.nodes, settings.event_queue, settings.stall_timeout, settings.conversations)
        weakref.finalize(self, _close_in_background, self._pipeline).atexit = False
        share_process()
        # Before it aborts, ggml would wait for gdb to walk the whole process, while a server still looks healthy.
        os.environ.setdefault("GGML_NO_BACKTRACE", "1")
        began = time.perf_counter()
        try:
            with refuse_cpu_fallback():
                self._pipeline.open(progress)
        except OmniError:
            self.close()
            raise
        self._load_s = time.perf_counter() - began

    @property
    def stall(self) -> OmniError | None:
        """Why no conversation can start, for as long as a stage is stuck in its own code."""
        return self._pipeline.stall

    def describe(self) -> dict[str, Any]:
        """What is loaded and where it runs, as it appears in a report."""
        recipe = self._recipe
        stages = {
            node.name: {
                "queue": node.queue,
                "device": node.placement.device,
                "threads": node.placement.threads,
                "cpus": node.placement.cpus and sorted(node.placement.cpus),
            }
            for node in recipe.nodes
        }
        facts = dict(recipe.facts)
        if reason := recipe.nodes[0].placement.reason:
            facts["placement"] = reason
        return {
            "engine": recipe.name,
            "facts": facts,
            "stages": stages,
            "frame_samples": recipe.frame_samples,
            "output_rate": recipe.output_rate,
            "load_s": round(self._load_s, 3),
        }

    def usage(self) -> dict[str, Any]:
        """Its `seats`, how many are `taken`, and for each stage the `batches` computed so far, counted by size."""
        pipeline = self._pipeline
        return {"seats": self.settings.conversations, "taken": pipeline.seats_taken(), "batches": pipeline.batches()}

    def start(self, observer: Observer | None = None, options: Options | None = None) -> Conversation:
        """Begin a duplex conversation. `observer` gets every span, on the workers' threads."""
        if "duplex" not in self.abilities:
            raise OmniError(f"{self.settings.model} is a text-only model, which can chat but not listen or speak")
        opening = self._opening(options or Options(), duplex=True)
        return Conversation(self, self._run(opening), self._recipe, opening, observer)

    def chat(self, observer: Observer | None = None, options: Options | None = None) -> Chat:
        """Begin a turn-based chat."""
        opening = self._opening(options or Options(), duplex=False)
        return Chat(self, self._run(opening), self._recipe, opening, observer)

    def make_voice(self, source: Floats | Path) -> GgufFile:
        """A prompt cache in memory, for `Options(voice=...)`. It takes no seat.

        `source` is a clip's samples, a clip's file, or the folder of one of the accuracy harness's prompt bundles.
        """
        if self._recipe.make_voice is None:
            raise OmniError(f"this {self._recipe.name} engine cannot take other voices")
        return self._recipe.make_voice(source)

    def close(self) -> None:
        self._pipeline.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _opening(self, options: Options, duplex: bool) -> Opening:
        settings = changed(self.settings if duplex else with_chat_defaults(self.settings), options.settings)
        opening = Opening(settings, duplex, options.raw_prompt, options.reference, options.voice)
        if settings.speech and "speech" not in self.abilities:
            notice = "there is no speech, since the engine was opened without it"
            opening = replace(opening, settings=settings.changed({"speech": False})).noting(notice)
        self._pipeline.free_seat()  # refuse now, not after a voice has been made
        return self._recipe.prepare(opening)

    def _run(self, opening: Opening) -> Run:
        run = self._pipeline.start(opening, Timeline(), _DUPLEX_PATIENCE_MS if opening.duplex else _CHAT_PATIENCE_MS)
        try:
            run.push(opening, frame=0)
            run.barrier(self._recipe.nodes[-1].name)
        except BaseException:  # Ctrl-C included, which would otherwise leave the seat taken for good
            run.stop()
            raise
        return run


def open_engine(settings: Settings | None = None, progress: Callable[[str], None] = lambda _: None) -> Engine:
    """Load and warm up MiniCPM-o, a text-only GGUF, or `lite` if no model is named. `progress` hears of each step."""
    model = find_model(settings or Settings())
    return Engine(model.recipe(), model.settings, progress)


def _close_in_background(pipeline: Pipeline) -> None:
    """The garbage collector may call this on any thread, even a worker's own."""
    if not pipeline.closing:
        threading.Thread(target=pipeline.close, name="omni-close", daemon=True).start()


def share_process() -> None:
    """Keep the stages out of each other's way. Both changes hold for the whole process."""
    # A stage retakes the GIL after every native call, and by default would wait 5 ms for a busy thread each time.
    sys.setswitchinterval(min(sys.getswitchinterval(), _SWITCH_INTERVAL_S))
    # numpy's products here are tiny, and its pool is neither pinned nor asleep when idle.
    for library in ThreadpoolController().select(user_api="blas").lib_controllers:
        if "torch" not in library.filepath:
            library.set_num_threads(1)
