"""`lite`'s stages from text to sound. Each imports its library after its thread is pinned."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import soxr

from omni_pipeline.events import Floats, Speech
from omni_pipeline.lite.models import Models, read_json
from omni_pipeline.lite.playback import OUTPUT_RATE, Reply
from omni_pipeline.llm.sampling import finite, random_stream
from omni_pipeline.runtime.placement import Placement
from omni_pipeline.runtime.stage import Stage
from omni_pipeline.settings import Settings

_PAUSE_SAMPLES = OUTPUT_RATE // 10  # after each phrase
_MOST_PHONEMES = 1000  # in one phrase; only a run of digits or symbols comes near it


@dataclass(frozen=True)
class Phrase:
    """Each stage from the LLM on fills in one more field."""

    reply: Reply
    seed: int
    index: int
    final: bool
    text: str
    phonemes: str = ""
    latent: Floats | None = None


class LiteStage(Stage):
    def __init__(self, models: Models, settings: Settings) -> None:
        self._models, self._settings = models, settings


class PhonemeStage(LiteStage):
    def open(self, placement: Placement) -> None:
        from omni_pipeline.lite.espeak import phonemes

        self._phonemes, self._voice = phonemes, read_json(self._models["voice_config"])["espeak"]["voice"]

    def warm_up(self) -> None:
        self._phonemes("Ready.", self._voice)

    def process(self, phrase: Phrase) -> Iterator[object]:
        yield replace(phrase, phonemes=self._phonemes(phrase.text, self._voice)[:_MOST_PHONEMES])


class FlowStage(LiteStage):
    def open(self, placement: Placement) -> None:
        from omni_pipeline.lite.piper import FRAME_SAMPLES, PiperFlow

        self._flow = PiperFlow(self._models, placement.threads, random_stream(self._settings.seed, "noise"))
        self._frame_s = FRAME_SAMPLES / read_json(self._models["voice_config"])["audio"]["sample_rate"]

    def warm_up(self) -> None:
        self._flow("a " * 16, random_stream(0, "flow"))

    def process(self, phrase: Phrase) -> Iterator[object]:
        if not phrase.index:
            self._rng = random_stream(phrase.seed, "flow", phrase.reply.turn)
        latent = finite(self._flow(phrase.phonemes, self._rng), "the flow's output") if phrase.phonemes else None
        frames = 0 if latent is None else latent.shape[1]
        phrase.reply.plan(phrase.text, round(frames * self._frame_s * OUTPUT_RATE) + _PAUSE_SAMPLES)
        yield replace(phrase, latent=latent)


class VocoderStage(LiteStage):
    def open(self, placement: Placement) -> None:
        from omni_pipeline.lite.piper import PiperVocoder

        self._vocoder = PiperVocoder(self._models, placement.threads)
        self._rate = read_json(self._models["voice_config"])["audio"]["sample_rate"]

    def warm_up(self) -> None:
        self._vocoder.warm_up()

    def process(self, phrase: Phrase) -> Iterator[object]:
        resampler = soxr.ResampleStream(self._rate, OUTPUT_RATE, 1)
        nothing = [(np.empty(0, np.float32), True)]
        for chunk, last in nothing if phrase.latent is None else self._vocoder.chunks(phrase.latent, not phrase.index):
            samples = resampler.resample_chunk(finite(chunk, "the vocoder's output"), last)
            samples = np.pad(samples.clip(-1, 1), (0, _PAUSE_SAMPLES * last))
            yield Speech(samples=samples, rate=OUTPUT_RATE, turn=phrase.reply.turn, final=last and phrase.final)
            phrase.reply.made(len(samples), last and phrase.final)
