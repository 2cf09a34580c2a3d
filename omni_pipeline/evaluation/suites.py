"""The three suites: their data, their settings, and the gates that the challenge sets on them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from omni_pipeline.evaluation import data_sets, frames, prompts
from omni_pipeline.evaluation.items import Item, Row

MINICPM = "minicpm-o-4.5"  # as `Engine.describe` names it
HARNESS_ODE_STEPS = 10  # for reading aloud, against 5 in duplex


@dataclass(frozen=True)
class Measure:
    """The mean, over the items, of one field of their rows."""

    name: str
    field: str
    gate: float
    higher_is_better: bool
    percent: bool
    digits: int

    def of(self, row: Row) -> float | None:
        value = row.get(self.field)
        return None if value is None else float(value) * (100 if self.percent else 1)

    def show(self, value: float, sign: str = "") -> str:
        return f"{value:{sign}.{self.digits}f}"


@dataclass(frozen=True, kw_only=True)
class Suite:
    name: str
    read: Callable[[Path], list[Item]]
    official_items: int
    measures: tuple[Measure, ...]
    settings: Mapping[str, object]  # where the user chose none
    packages: tuple[str, ...] = ()  # of the `evaluate` extra


@dataclass(frozen=True, kw_only=True)
class QuestionSuite(Suite):
    choose: frames.Chooser
    letter: Callable[[str], str]
    max_tokens: int


_QUESTION_SETTINGS = {
    "speech": False,
    "context": 8192,  # 64 frames and a minute of sound take 5,200. The harness's 40,960 would only cost memory
    "sampling.temperature": 0.0,
    "sampling.top_p": 0.8,
    "sampling.top_k": 100,
    "sampling.repetition_penalty": 1.02,
    "sampling.repetition_window": 64,
}

VIDEO_MME = QuestionSuite(
    name="video-mme",
    read=data_sets.read_video_mme,
    official_items=2700,
    measures=(Measure("accuracy", "correct", gate=67.0, higher_is_better=True, percent=True, digits=1),),
    settings=_QUESTION_SETTINGS,
    packages=("pyarrow",),
    choose=frames.video_mme_shots,
    letter=prompts.video_mme_letter,
    max_tokens=100,
)
DAILY_OMNI = QuestionSuite(
    name="daily-omni",
    read=data_sets.read_daily_omni,
    official_items=1197,
    measures=(Measure("accuracy", "correct", gate=77.5, higher_is_better=True, percent=True, digits=1),),
    settings=_QUESTION_SETTINGS,
    choose=frames.daily_omni_shots,
    letter=prompts.daily_omni_letter,
    max_tokens=128,
)
SEED_TTS = Suite(
    name="seed-tts",
    read=data_sets.read_seed_tts,
    official_items=2020,
    measures=(
        Measure("WER", "wer", gate=1.56, higher_is_better=False, percent=True, digits=3),
        Measure("similarity", "similarity", gate=0.689, higher_is_better=True, percent=False, digits=3),
    ),
    settings={"vision": False},
    packages=("jiwer", "opencc", "zhon"),
)
SUITES = {suite.name: suite for suite in (VIDEO_MME, DAILY_OMNI, SEED_TTS)}
