"""A suite's run on the model that the settings name: what is left to do, and doing it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import TypeVar

from omni_pipeline import Engine, OmniError, Settings, __version__, open_engine
from omni_pipeline.commands.evaluate.loading import (
    WHISPER,
    load_whisper,
    open_for_cloning,
    open_for_questions,
    weights_caveat,
    with_defaults,
)
from omni_pipeline.commands.evaluate.showing import counted, show_question_engine
from omni_pipeline.commands.view import notice, print_engine, progress
from omni_pipeline.engine.chat import language_of
from omni_pipeline.evaluation.items import Damaged, Item, Question, Row, Sentence, in_groups
from omni_pipeline.evaluation.questions import answer_video
from omni_pipeline.evaluation.results import SPEECH, Results, Summary
from omni_pipeline.evaluation.scorers import OFFICIAL, OfficialScorer, RecogniserScorer, Scorer
from omni_pipeline.evaluation.seats import in_every_seat
from omni_pipeline.evaluation.speech import speak_sentences, wav_path
from omni_pipeline.evaluation.suites import HARNESS_ODE_STEPS, SEED_TTS, QuestionSuite, Suite
from omni_pipeline.inputs import Language
from omni_pipeline.recipes import find_model
from omni_pipeline.recipes.minicpm import Minicpm
from omni_pipeline.recipes.text import TextModel
from omni_pipeline.settings.changes import with_chat_defaults
from omni_pipeline.settings.loading import flatten
from omni_pipeline.voices.models import download_models, find_models

_VIDEO_MB = 160  # the embeddings of a seat's video, and of its last one while they age out of the cache

Kind = TypeVar("Kind", bound=Item)


class SuiteRun(ABC):
    def __init__(self, suite: Suite, settings: Settings) -> None:
        self._suite = suite
        self._model = find_model(with_defaults(settings, suite.settings))
        if isinstance(self._model, TextModel):
            raise self._model.not_minicpm()

    def heading(self) -> Summary:
        """The part of the summary that says how the run is made."""
        settings = flatten(with_chat_defaults(self._model.settings).model_dump())
        values = {name: str(value.resolve()) if isinstance(value, Path) else value for name, value in settings}
        return {"suite": self._suite.name, "omni_pipeline": __version__, "scorer": None, "settings": values}

    def caveats(self) -> list[str]:
        """Why no gate can be judged, whatever the score."""
        caveat = weights_caveat(self._model)
        return [caveat] if caveat else []

    def run(self, items: Sequence[Item], results: Results) -> None:
        """Whatever has no row yet, or had a fault the last time. The engine loads only if there is any."""
        for item in items:
            if isinstance(item, Damaged):
                _record(item.row(fault="data", error=item.problem), results)
        if done := sum(_is_done(results.row(item)) for item in items):
            print(f"{done:,} of {len(items):,} items are done already", flush=True)
        self._run(items, results)

    @abstractmethod
    def _run(self, items: Sequence[Item], results: Results) -> None: ...

    def _work_through(
        self, engine: Engine, waiting: Sequence[Kind], work: Callable[[list[Kind]], Iterator[Row]], results: Results
    ) -> None:
        results.save({"engine": engine.describe()})
        with closing(in_every_seat(engine, in_groups(waiting), work)) as rows:
            for row in counted(rows, len(waiting), self._suite.name):
                _record(row, results)


class QuestionRun(SuiteRun):
    def __init__(self, suite: QuestionSuite, settings: Settings) -> None:
        cache_mb = max(settings.media_cache_mb, _VIDEO_MB * settings.conversations)
        super().__init__(suite, with_defaults(settings, {"media_cache_mb": cache_mb}))
        self._questions = suite
        if not self._model.settings.vision:
            raise OmniError(f"{suite.name} needs vision, which is off")

    def _run(self, items: Sequence[Item], results: Results) -> None:
        waiting = [item for item in items if isinstance(item, Question) and not _is_done(results.row(item))]
        if waiting and not any(question.video.exists() for question in items if isinstance(question, Question)):
            raise OmniError(f"none of the videos is there: the first should be {waiting[0].video}")
        if waiting:
            with open_for_questions(self._model.settings) as engine:
                show_question_engine(engine)
                self._work_through(engine, waiting, partial(answer_video, engine, self._questions), results)


class SpeechRun(SuiteRun):
    """All the speech is made first, and then scored, so that the two never share the memory."""

    def __init__(
        self, settings: Settings, items: Sequence[Item], language: Language, harness: Path | None, hub: str
    ) -> None:
        """`harness` has the official scorers. `hub` is where the models that make a voice are fetched from."""
        self._hub = hub
        clips = [item.clip is not None for item in items if isinstance(item, Sentence)]
        self._clones = settings.model is not None and all(clips)
        super().__init__(SEED_TTS, with_defaults(settings, {"ode_steps": HARNESS_ODE_STEPS} if self._clones else {}))
        self._language = language
        self._has_clips = any(clips)
        if not settings.speech:
            raise OmniError(f"{SEED_TTS.name} needs speech, which is off")
        if language == "zh" and not isinstance(self._model, Minicpm):
            raise OmniError("these sentences are in Chinese, and lite reads only English: pass -m")
        self._scorer: Scorer = RecogniserScorer(WHISPER, partial(load_whisper, settings), language)
        if harness:
            self._scorer = OfficialScorer(harness, language)

    def heading(self) -> Summary:
        heading = super().heading()
        return heading | {"scorer": self._scorer.name, "settings": heading["settings"] | {"language": self._language}}

    def caveats(self) -> list[str]:
        caveats = super().caveats()
        if self._scorer.name != OFFICIAL:
            caveats.append(f"it was scored by {self._scorer.name}, not by the official scorers")
        if self._language != "zh":
            caveats.append("the gates are for the Chinese set")
        return caveats

    def _run(self, items: Sequence[Item], results: Results) -> None:
        folder = results.folder / SPEECH
        folder.mkdir(exist_ok=True)
        sentences = [item for item in items if isinstance(item, Sentence)]
        waiting = [each for each in sentences if not (_is_done(results.row(each)) and wav_path(folder, each).exists())]
        if waiting:
            with self._open() as engine:
                print_engine(engine.describe())
                self._work_through(engine, waiting, partial(speak_sentences, engine, self._language, folder), results)
        rows = {each.id: row for each in sentences if (row := results.row(each)) and "wer" not in row and _is_done(row)}
        if unscored := [each for each in sentences if each.id in rows]:
            for sentence, scores in counted(self._scorer.scores(unscored, folder), len(unscored), "scoring"):
                results.add(rows[sentence.id] | scores | {"scorer": self._scorer.name})

    def _open(self) -> Engine:
        model = self._model
        if self._has_clips:
            if not isinstance(model, Minicpm):
                notice("lite has one voice, so the clips are not used")
            elif not find_models(model.bundle, model.settings.voice_models):
                download_models(self._hub)
        return open_for_cloning(model.settings) if self._clones else open_engine(model.settings, progress)


def main_language(items: Sequence[Item]) -> Language:
    ((language, _),) = Counter(language_of(item.text) for item in items if isinstance(item, Sentence)).most_common(1)
    return language


def _is_done(row: Row | None) -> bool:
    return row is not None and "fault" not in row


def _record(row: Row, results: Results) -> None:
    results.add(row)
    if "fault" in row:
        notice(f"{row['id']}: {row['error']}")
