"""Asking about a video, in the harness's layout."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import chain, repeat

import numpy as np

from omni_pipeline import Chat, Engine, Finished, Frame, Message, OmniError, Options, Text
from omni_pipeline.evaluation.frames import cut_at, read_shots, read_sound
from omni_pipeline.evaluation.items import Question, Row
from omni_pipeline.evaluation.prompts import AFTER_VOICE, BEFORE_VOICE
from omni_pipeline.evaluation.suites import MINICPM, QuestionSuite
from omni_pipeline.events import INPUT_RATE, Floats, Picture

_NO_SOUND: Floats = np.empty(0, np.float32)
_EMBEDDING_SAMPLES = INPUT_RATE // 10


class Asker:
    """Holds a seat from its first question until it is closed, so that a video's frames stay in the LLM's cache."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._is_minicpm = engine.describe()["engine"] == MINICPM
        self._chat: Chat | None = None

    def ask(
        self, pictures: Sequence[Picture], sounds: Sequence[Floats], prompt: str, max_tokens: int, max_slices: int = 1
    ) -> tuple[str, Finished]:
        """The reply, which owes nothing to earlier questions. `sounds` has a piece for each picture, or none."""
        message = Message("user", [*self._media(pictures, sounds, max_slices), prompt])
        if self._chat is None:
            self._chat = self._engine.chat(options=self._options())
        try:
            self._chat.ask([message], max_tokens=max_tokens, forget=True)
            reply = ""
            for event in self._chat.events():
                if isinstance(event, Text):
                    reply += event.text
                elif isinstance(event, Finished):
                    return reply, event
            raise OmniError("the engine was closed")
        except OmniError:
            self.close()
            raise

    def close(self) -> None:
        if self._chat:
            self._chat.close()
        self._chat = None

    def _options(self) -> Options:
        if not self._is_minicpm:
            return Options(settings={"system_prompt": self._engine.settings.system_prompt or ""})
        if self._engine.settings.ref_audio:
            return Options(raw_prompt=(BEFORE_VOICE, AFTER_VOICE))
        return Options(raw_prompt=(BEFORE_VOICE + AFTER_VOICE, ""))  # the harness's two audio marks stay, empty

    def _media(self, pictures: Sequence[Picture], sounds: Sequence[Floats], max_slices: int) -> Iterator[Frame | str]:
        frames = [Frame(_NO_SOUND, (picture,), max_slices=max_slices) for picture in pictures]
        if not self._is_minicpm:  # lite transcribes sound, which takes whole sentences
            yield from frames
            yield Frame(np.concatenate([_NO_SOUND, *sounds]))
            return
        for frame, sound in zip(frames, chain(sounds, repeat(_NO_SOUND)), strict=False):
            yield from (frame, "\n")
            if len(sound):
                yield from (Frame(np.pad(sound, (0, -len(sound) % _EMBEDDING_SAMPLES))), "\n")


def answer_video(engine: Engine, suite: QuestionSuite, questions: Sequence[Question]) -> Iterator[Row]:
    """A row for each of one video's questions. Its media are read once."""
    first = questions[0]
    try:
        shots, pictures = read_shots(first.video, suite.choose)
        sounds = cut_at(read_sound(first.sound), shots) if first.sound else []
    except OmniError as error:
        yield from (question.row(fault="data", error=str(error)) for question in questions)
        return
    with closing(Asker(engine)) as asker:
        for question in questions:
            began = time.perf_counter()
            try:
                reply, finished = asker.ask(pictures, sounds, question.prompt, suite.max_tokens)
            except OmniError as error:
                yield question.row(fault="engine", error=str(error), correct=False)
                continue
            letter = suite.letter(reply)
            yield question.row(
                reply=reply,
                letter=letter,
                answer=question.answer,
                correct=letter == question.answer,
                frames=len(pictures),
                prompt_tokens=finished.prompt_tokens,
                cached_tokens=finished.cached_tokens,
                took_s=round(time.perf_counter() - began, 3),
            )
