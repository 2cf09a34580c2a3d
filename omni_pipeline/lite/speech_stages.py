"""`lite`'s modules and stages from text to sound. Each module imports its library once its thread is pinned."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import soxr

from omni_pipeline.events import Floats, Speech
from omni_pipeline.inputs import Opening
from omni_pipeline.lite.models import Models, read_json
from omni_pipeline.lite.playback import OUTPUT_RATE, Reply
from omni_pipeline.llm.sampling import finite, random_stream
from omni_pipeline.runtime.placement import Placement
from omni_pipeline.runtime.stage import Module, Stage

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
    again: str = ""  # said before the text, to pick up a sentence that was cut
    phonemes: str = ""
    latent: Floats | None = None


class _Stateless(Module, Stage):
    """A module that keeps nothing from one phrase to the next, and so is every conversation's stage."""

    def new_stage(self, opening: Opening, seat: int) -> Stage:
        return self


class PhonemeModule(_Stateless):
    def __init__(self, models: Models, placement: Placement) -> None:
        from omni_pipeline.lite.espeak import phonemes
        from omni_pipeline.lite.spoken import spoken

        self._phonemes = phonemes
        self._spoken = spoken
        self._voice = read_json(models["voice_config"])["espeak"]["voice"]

    def warm_up(self) -> None:
        self._phonemes(self._spoken("Ready at 6:00."), self._voice)

    def process(self, phrase: Phrase) -> Iterator[object]:
        phonemes = self._phonemes(self._spoken(phrase.again + phrase.text), self._voice)
        yield replace(phrase, phonemes=phonemes[:_MOST_PHONEMES])


class LatentModule(Module):
    def __init__(self, models: Models, seed: int, placement: Placement) -> None:
        from omni_pipeline.lite.piper import FRAME_SAMPLES, PiperFlow

        self.flow = PiperFlow(models, placement.threads, random_stream(seed, "noise"))
        self.frame_s = FRAME_SAMPLES / read_json(models["voice_config"])["audio"]["sample_rate"]

    def warm_up(self) -> None:
        self.flow("a " * 16, random_stream(0, "flow"))

    def new_stage(self, opening: Opening, seat: int) -> Stage:
        return LatentStage(self)


class LatentStage(Stage):
    def __init__(self, module: LatentModule) -> None:
        self._module = module
        self._rng: np.random.Generator | None = None  # the turn's

    def process(self, phrase: Phrase) -> Iterator[object]:
        if self._rng is None or phrase.index == 0:
            self._rng = random_stream(phrase.seed, "flow", phrase.reply.turn)
        samples = _PAUSE_SAMPLES
        latent = None
        if phrase.phonemes:
            latent = finite(self._module.flow(phrase.phonemes, self._rng), "the flow's output")
            samples += round(latent.shape[1] * self._module.frame_s * OUTPUT_RATE)
        phrase.reply.plan(phrase.text, samples)
        yield replace(phrase, latent=latent)


class WaveModule(_Stateless):
    def __init__(self, models: Models, placement: Placement) -> None:
        from omni_pipeline.lite.piper import PiperVocoder

        self._vocoder = PiperVocoder(models, placement.threads)
        self._rate = read_json(models["voice_config"])["audio"]["sample_rate"]

    def warm_up(self) -> None:
        self._vocoder.warm_up()

    def process(self, phrase: Phrase) -> Iterator[object]:
        resampler = soxr.ResampleStream(self._rate, OUTPUT_RATE, 1)
        chunks: Iterable[tuple[Floats, bool]] = [(np.empty(0, np.float32), True)]
        if phrase.latent is not None:
            chunks = self._vocoder.chunks(phrase.latent, phrase.index == 0)
        for chunk, last in chunks:
            samples = resampler.resample_chunk(finite(chunk, "the vocoder's output"), last).clip(-1, 1)
            if last:
                samples = np.pad(samples, (0, _PAUSE_SAMPLES))
            final = last and phrase.final
            yield Speech(samples=samples, rate=OUTPUT_RATE, turn=phrase.reply.turn, final=final)
            phrase.reply.made(len(samples), final)
