"""One duplex conversation: frames go in, events come out."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from omni_pipeline.engine.overload import Gate
from omni_pipeline.engine.session import Session
from omni_pipeline.errors import OmniError
from omni_pipeline.events import INPUT_RATE, Dropped, Frame
from omni_pipeline.inputs import Opening, Step
from omni_pipeline.media.framing import Framer, check_frame
from omni_pipeline.recipes.recipe import Recipe
from omni_pipeline.runtime.run import Run
from omni_pipeline.runtime.timeline import Observer

_LONGEST_FINISH_S = 120  # of silence fed after the input, to a model that will not stop talking


class Conversation(Session):
    """Made by `Engine.start`. `play` does the feeding on a thread of its own.

    `prompt_tokens` is the length of its system prompt, with the reference voice.
    """

    _CHANGEABLE = ("sampling", "max_slices", "force_listen_count")

    def __init__(self, engine: object, run: Run, recipe: Recipe, opening: Opening, observer: Observer | None) -> None:
        super().__init__(engine, run, recipe, opening, observer)
        self._framer = Framer(recipe.frame_samples)
        self._pace_ms: float | None = None  # between frames; None while the input keeps its own time
        self._gate = Gate(run, recipe.frame_samples / INPUT_RATE, self._settings.max_lag)
        self._dropped = 0
        self.prompt_tokens = sum(stage.prompt_positions() for stage in run.stages.values())

    def push(self, frame: Frame, *, live: bool = False) -> None:
        """Add input of any length. It waits while the first queues are full, and nothing is dropped.

        `live` input is dropped instead, pictures first, when the engine is `max_lag` seconds behind real time.
        """
        self._require_abilities(frame)
        for whole in self._framer.add(frame):
            if live and self._settings.max_lag:
                self._send_live(whole)
            else:
                self._send(whole)

    def check(self, frame: Frame, settings: Mapping[str, object] | None = None) -> None:
        """Refuse now a frame that `push` would refuse, or that would end the conversation by not fitting its context.

        `settings` are those that `change` will be given before it.
        """
        check_frame(frame)
        self._require_abilities(frame)
        self._require_room(Step(**vars(frame), settings=self._changed(settings or {}), cut=lambda: False))

    def end(self, finish_reply: bool = True) -> None:
        """There is no more input. A reply under way is finished on silence, unless `finish_reply` is false."""
        for whole in self._framer.flush():
            self._send(whole)
        if self._recipe.input_is_clock:
            self._pace_ms = 0  # nobody can interrupt now, so the playback need not be sat through
        if finish_reply:
            self._finish_reply()
        self._run.end()

    def play(self, frames: Iterable[Frame], interval_ms: float | None = 1000, finish_reply: bool = True) -> None:
        """Push `frames` in the background, then `end`.

        A second of input goes in every `interval_ms`. 0 is unpaced; None is for a live source, which paces itself.
        """
        self._pace_ms = None if interval_ms is None else interval_ms * self._recipe.frame_samples / INPUT_RATE

        def feed() -> None:
            try:
                for frame in frames:
                    seen = frame if "pictures" in self._recipe.abilities else replace(frame, pictures=())
                    self.push(seen, live=interval_ms is None)
                self.end(finish_reply)
            except OmniError as error:
                self._run.stop(error)
            except BaseException as error:
                failure = OmniError(f"reading the input failed: {type(error).__name__}: {error}")
                failure.__cause__ = error
                self._run.stop(failure)

        self._run.feeder = threading.Thread(target=feed, name="omni-input", daemon=True)
        self._run.feeder.start()

    def change(self, settings: Mapping[str, object]) -> None:
        """As for any session. A `force_listen_count` counts from the next frame."""
        super().change(settings)
        if "force_listen_count" in settings:
            until = self._run.inputs - self._dropped + self._settings.force_listen_count
            self._settings = self._settings.changed({"force_listen_count": until})

    def _require_abilities(self, frame: Frame) -> None:
        if frame.pictures and "pictures" not in self._recipe.abilities:
            raise OmniError(f"this {self._recipe.name} engine has no vision, so it cannot take pictures")
        if frame.text:
            self._require("typing")

    def _finish_reply(self) -> None:
        silence = Frame(np.zeros(self._recipe.frame_samples, np.float32))
        for _ in range(_LONGEST_FINISH_S * INPUT_RATE // len(silence.sound)):
            if not self._run.reply_open(self._recipe.decider):
                return
            self._send(silence)

    def _send_live(self, frame: Frame) -> None:
        self._start_clock()
        pictures = len(frame.pictures)
        verdict = self._gate.admit(self._run.inputs + 1, pictures > 0)
        if verdict == "nothing" and not frame.text:  # typed words are never dropped
            if frame.force_listen:
                self.interrupt()
            self._count_input(self._run.timeline.now())
            self._dropped += 1
            self._run.tell(Dropped(frame=self._run.inputs, pictures=pictures, samples=len(frame.sound)))
            return
        # The gate bounds what is inside, and a wait for room would only move the lag to the source.
        self._send(frame if verdict == "whole" else replace(frame, pictures=()), wait=verdict == "nothing")
        if verdict != "whole" and pictures:
            self._run.tell(Dropped(frame=self._run.inputs, pictures=pictures, samples=0))

    def _send(self, frame: Frame, wait: bool = True) -> None:
        self._start_clock()
        if self._pace_ms == 0 and self._recipe.input_is_clock:
            self._run.barrier(self._recipe.nodes[-1].name)
        # A paced frame counts from when it was due, so that full queues show as latency.
        due = self._run.inputs * self._pace_ms if self._pace_ms else self._run.timeline.now()
        self._run.sleep_until(due)
        step = Step(**vars(frame), settings=self._settings, cut=self._count_input(due))
        self._run.push(step, self._run.inputs, wait)
