"""MiniCPM-o's six stages, and the messages between them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from omni_pipeline.errors import OmniError
from omni_pipeline.events import INPUT_RATE, Floats, Frame, Speech
from omni_pipeline.minicpm.bundle import MEL_BINS, TOKENIZER_CONFIG, Bundle
from omni_pipeline.minicpm.dialogue import Dialogue, Words
from omni_pipeline.minicpm.hearing import Hearing
from omni_pipeline.minicpm.interfaces import Backend, Decoder, LanguageModel
from omni_pipeline.minicpm.samplers import TokenSampler, sample_code
from omni_pipeline.minicpm.sight import Sight
from omni_pipeline.minicpm.speaker import Speaker
from omni_pipeline.minicpm.token2wav import OUTPUT_RATE, SILENCE_CODE, WINDOW_CODES, CodeBuffer, WaveStream, mel_frames
from omni_pipeline.minicpm.vocabulary import Vocabulary
from omni_pipeline.runtime.placement import Placement
from omni_pipeline.runtime.stage import Lap, Stage
from omni_pipeline.sampling import finite, random_stream
from omni_pipeline.settings import Settings


@dataclass(frozen=True)
class Prompt:
    """Opens a conversation. The voice is samples on its way to the APM, and embeddings from there on."""

    voice: Floats | None


@dataclass(frozen=True)
class Sound:
    embeddings: Floats
    force_listen: bool


@dataclass(frozen=True)
class Codes:
    codes: list[int]
    turn: int
    ends_turn: bool


@dataclass(frozen=True)
class Mel:
    mel: Floats
    turn: int
    final: bool


class ModelStage(Stage):
    def __init__(self, backend: Backend, bundle: Bundle, settings: Settings) -> None:
        self._backend, self._bundle, self._settings = backend, bundle, settings


class VpmStage(ModelStage):
    def open(self, placement: Placement) -> None:
        self.sight = Sight(self._bundle["vision"], self._backend.vision(self._bundle, placement))

    def warm_up(self) -> None:
        # A full-size picture takes seconds on a CPU, and a small one touches the same weights.
        (tile,) = self.sight.tiles(np.zeros((1, 1, 3), np.uint8), 1)
        self.sight.encode(tile.crop((0, 0, 4 * self.sight.patch, 4 * self.sight.patch)))

    def process(self, item: Frame | Prompt) -> Iterator[object]:
        pictures = []
        for picture in item.pictures if isinstance(item, Frame) else ():
            tiles = []
            for tile in self.sight.tiles(picture, self._settings.max_slices):
                tiles.append(finite(self.sight.encode(tile), "the VPM's output"))
                yield Lap("tile")
            pictures.append(tiles)
        yield pictures


class ApmStage(ModelStage):
    def open(self, placement: Placement) -> None:
        self.hearing = Hearing(self._bundle["audio"], self._backend.audio(self._bundle, placement))

    def warm_up(self) -> None:
        for _ in range(2):  # the first chunk has a shape of its own
            self.hearing.second(np.zeros(INPUT_RATE, np.float32))

    def reset(self) -> None:
        self.hearing.reset()

    def process(self, item: Frame | Prompt) -> Iterator[object]:
        if isinstance(item, Frame):
            yield Sound(finite(self.hearing.second(item.sound)[1], "the APM's output"), item.force_listen)
        else:
            yield item if item.voice is None else Prompt(finite(self.hearing.clip(item.voice)[1], "the APM's output"))


class LlmStage(ModelStage):
    model: LanguageModel

    def open(self, placement: Placement) -> None:
        self._vocabulary = Vocabulary(self._bundle.llm)
        self._unspeakable = self._vocabulary.unspeakable(self._bundle.folder / TOKENIZER_CONFIG)
        self.model = self._backend.llm(self._bundle, placement)

    def warm_up(self) -> None:
        rows = self.model.embed([self._vocabulary["<unit>"]] * 4)
        self.model.feed(rows[:1], hidden=True)
        self.model.feed(rows[1:])

    def reset(self) -> None:
        rng = random_stream(self._settings.seed, "llm")
        sampler = TokenSampler(self._settings.sampling, self._vocabulary, self._unspeakable, rng)
        self.dialogue = Dialogue(self.model, self._vocabulary, sampler, self._settings)

    def process(self, item: Sound | Prompt, pictures: list[list[Floats]] | None = None) -> Iterator[object]:
        if isinstance(item, Prompt):
            self.dialogue.begin(item.voice)
            return
        for result in self.dialogue.unit(item.embeddings, pictures or [], item.force_listen):
            if self._settings.speech or not isinstance(result, Words):
                yield result

    def interrupt(self) -> None:
        self.dialogue.interrupt()

    def close(self) -> None:
        if hasattr(self, "model"):
            self.model.close()


class _SpeechStage(ModelStage):
    """Holds the state of one turn at a time."""

    _name: str
    _turn: int | None = None

    def reset(self) -> None:
        self._turn = None

    def interrupt(self) -> None:
        if self._turn is not None:
            self.reset()

    def _begins(self, turn: int) -> bool:
        if turn == self._turn:
            return False
        if self._turn is not None:
            raise OmniError(f"turn {turn} began before turn {self._turn} had ended")
        self._turn, self._rng = turn, random_stream(self._settings.seed, self._name, turn)
        return True


class TtsStage(_SpeechStage):
    _name = "tts"
    decoder: Decoder

    def open(self, placement: Placement) -> None:
        self.decoder = self._backend.tts(self._bundle, placement)
        self.speaker = Speaker(self._bundle, self.decoder, self._settings.sampling.max_unit_tokens)

    def warm_up(self) -> None:
        self.decoder.feed(self.speaker.audio_bos.repeat(4, axis=0))
        self.decoder.feed(self.decoder.embed([SILENCE_CODE]))

    def reset(self) -> None:
        super().reset()
        self.speaker.reset()
        self._first_chunk = True

    def process(self, words: Words) -> Iterator[object]:
        self._begins(words.turn)
        condition = self.speaker.condition(words.tokens, words.hidden)
        if not words.ends_unit:
            self.speaker.read(condition)
            return
        may_end, rules = self._first_chunk or words.ends_turn, self._settings.sampling
        codes = self.speaker.speak(
            condition, lambda logits, chunk: sample_code(logits, chunk, may_end, rules, self._rng)
        )
        self._first_chunk = False
        if words.ends_turn:
            self.reset()
        yield Codes(codes, words.turn, words.ends_turn)

    def close(self) -> None:
        if hasattr(self, "decoder"):
            self.decoder.close()


class FlowStage(_SpeechStage):
    _name = "flow"

    def open(self, placement: Placement) -> None:
        self._temperature = float(self._bundle["prompt_cache"].meta.get("mtmd.prompt_cache.temperature", 1.0))
        self.flow = self._backend.flow(self._bundle, placement)

    def warm_up(self) -> None:
        noise = np.zeros((MEL_BINS, mel_frames(WINDOW_CODES, False)), np.float32)
        self.flow.run([SILENCE_CODE] * WINDOW_CODES, noise, False)

    def reset(self) -> None:
        super().reset()
        self.flow.reset()
        self._buffer = CodeBuffer()

    def process(self, item: Codes) -> Iterator[object]:
        self._begins(item.turn)
        for codes, final in self._buffer.add(item.codes, item.ends_turn):
            noise = self._rng.standard_normal((MEL_BINS, mel_frames(len(codes), final)), np.float32)
            mel = finite(self.flow.run(codes, noise * self._temperature, final), "the flow's output")
            if final:
                self.reset()  # now, so that the next turn's first window does not wait for it
            yield Mel(mel, item.turn, final)

    def finish(self) -> Iterator[object]:
        if self._turn is not None:
            yield from self.process(Codes([], self._turn, ends_turn=True))


class VocoderStage(_SpeechStage):
    _name = "vocoder"

    def open(self, placement: Placement) -> None:
        self._vocoder = self._backend.vocoder(self._bundle, placement)

    def warm_up(self) -> None:
        stream, mel = WaveStream(self._vocoder), np.zeros((MEL_BINS, mel_frames(WINDOW_CODES, False)), np.float32)
        for _ in range(2):  # the first window has a shape of its own
            stream.push(mel, np.zeros(stream.noise_shape(mel), np.float32), False)

    def reset(self) -> None:
        super().reset()
        self.stream = WaveStream(self._vocoder)

    def process(self, item: Mel) -> Iterator[object]:
        self._begins(item.turn)
        noise = self._rng.standard_normal(self.stream.noise_shape(item.mel), np.float32)
        samples = finite(self.stream.push(item.mel, noise, item.final), "the vocoder's output")
        if item.final:
            self.reset()
        yield Speech(samples=np.clip(samples, -1, 1), rate=OUTPUT_RATE, turn=item.turn, final=item.final)
