"""The stages that turn the LLM's words into sound, and the messages between them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from omni_pipeline.errors import OmniError
from omni_pipeline.events import Floats, Speech
from omni_pipeline.inputs import Opening
from omni_pipeline.llm.sampling import finite, random_stream
from omni_pipeline.minicpm.bundle import MEL_BINS
from omni_pipeline.minicpm.dialogue import Words
from omni_pipeline.minicpm.interfaces import CodeWindow
from omni_pipeline.minicpm.samplers import sample_chat_code, sample_code
from omni_pipeline.minicpm.speaker import CHUNK_CODES, Speaker
from omni_pipeline.minicpm.stage import ModelStage
from omni_pipeline.minicpm.token2wav import OUTPUT_RATE, SILENCE_CODE, WINDOW_CODES, CodeBuffer, WaveStream, mel_frames
from omni_pipeline.minicpm.voice_file import voice_temperature
from omni_pipeline.runtime.placement import Placement
from omni_pipeline.weights.gguf_file import GgufFile


@dataclass(frozen=True)
class Codes:
    codes: list[int]
    turn: int
    seed: int
    ends_turn: bool


@dataclass(frozen=True)
class Mel:
    mel: Floats
    turn: int
    seed: int
    final: bool


class _SpeechStage(ModelStage):
    """Holds the state of one turn at a time."""

    _name: str
    _turn: int | None = None

    def reset(self) -> None:
        self._turn = None

    def interrupt(self) -> None:
        if self._turn is not None:
            self.reset()

    def _begin(self, turn: int, seed: int) -> None:
        if turn == self._turn:
            return
        if self._turn is not None:
            raise OmniError(f"turn {turn} began before turn {self._turn} had ended")
        self._turn, self._seed, self._rng = turn, seed, random_stream(seed, self._name, turn)


class TtsStage(_SpeechStage):
    _name = "tts"

    def open(self, placement: Placement) -> None:
        self.decoder = self._own(self._backend.tts(self._bundle, placement))
        self.speaker = Speaker(self._bundle, self.decoder, self._settings.sampling.max_unit_tokens)

    def warm_up(self) -> None:
        self.decoder.feed(self.speaker.audio_bos.repeat(4, axis=0))
        self.decoder.feed(self.decoder.embed([SILENCE_CODE]))

    def reset(self) -> None:
        super().reset()
        self.speaker.reset()
        self._first_chunk = True
        self._recited: list[int] = []  # the codes of a chat's reply

    def process(self, words: Opening | Words) -> Iterator[object]:
        if isinstance(words, Opening):
            yield words
            return
        self._begin(words.turn, words.settings.seed)
        condition = self.speaker.condition(words.tokens, words.hidden)
        yield from self._recite(words, condition) if words.in_chat else self._speak(words, condition)

    def _speak(self, words: Words, condition: Floats) -> Iterator[Codes]:
        may_end, rules = self._first_chunk or words.ends_turn, words.settings.sampling
        self.speaker.most_words = rules.max_unit_tokens
        if not words.ends_unit:
            self.speaker.read(condition)
            return
        codes = self.speaker.speak(
            condition, lambda logits, chunk: sample_code(logits, chunk, may_end, rules, self._rng)
        )
        self._first_chunk = False
        yield self._hand_on(codes, words.turn, words.ends_turn)

    def _recite(self, words: Words, condition: Floats) -> Iterator[Codes]:
        """Codes go on a second at a time, wherever the conditions end."""
        codes, rules = self._recited, words.settings.sampling
        for code in self.speaker.recite(
            condition, words.ends_turn, lambda logits: sample_chat_code(logits, codes, rules, self._rng)
        ):
            codes.append(code)
            if not len(codes) % CHUNK_CODES:
                yield self._hand_on(codes[-CHUNK_CODES:], words.turn, ends_turn=False)
        if words.ends_turn:
            yield self._hand_on(codes[len(codes) - len(codes) % CHUNK_CODES :], words.turn, ends_turn=True)

    def _hand_on(self, codes: list[int], turn: int, ends_turn: bool) -> Codes:
        if ends_turn:
            self.reset()
        return Codes(codes, turn, self._seed, ends_turn)


class FlowStage(_SpeechStage):
    _name = "flow"

    def open(self, placement: Placement) -> None:
        self._temperature = voice_temperature(self._bundle["prompt_cache"])
        self._voice: object = None  # tells the file in use from any other; None is the engine's own
        self.flow = self._own(self._backend.flow(self._bundle, placement))

    def warm_up(self) -> None:
        noise = np.zeros((MEL_BINS, mel_frames(WINDOW_CODES, False)), np.float32)
        self.flow.run([CodeWindow(0, [SILENCE_CODE] * WINDOW_CODES, noise, final=False)])

    def reset(self) -> None:
        super().reset()
        self.flow.clear(0)
        self._buffer = CodeBuffer()

    def process(self, item: Opening | Codes) -> Iterator[object]:
        if isinstance(item, Opening):
            self._take_voice(item.voice if isinstance(item.voice, Path) else None)
            return
        self._begin(item.turn, item.seed)
        for codes, final in self._buffer.add(item.codes, item.ends_turn):
            noise = self._rng.standard_normal((MEL_BINS, mel_frames(len(codes), final)), np.float32)
            (mel,) = self.flow.run([CodeWindow(0, codes, noise * self._temperature, final)])
            finite(mel, "the flow's output")
            if final:
                self.reset()  # now, so that the next turn's first window does not wait for it
            yield Mel(mel, item.turn, item.seed, final)

    def finish(self) -> Iterator[object]:
        if self._turn is not None:
            yield from self.process(Codes([], self._turn, self._seed, ends_turn=True))

    def _take_voice(self, path: Path | None) -> None:
        wanted = path and (path, path.stat().st_mtime_ns)
        if wanted != self._voice:
            file = GgufFile(path) if path else self._bundle["prompt_cache"]
            self._voice = "unknown, should this fail"
            self.flow.use(0, file)
            self._voice, self._temperature = wanted, voice_temperature(file)


class VocoderStage(_SpeechStage):
    _name = "vocoder"

    def open(self, placement: Placement) -> None:
        self._vocoder = self._own(self._backend.vocoder(self._bundle, placement))

    def warm_up(self) -> None:
        stream, mel = WaveStream(self._vocoder), np.zeros((MEL_BINS, mel_frames(WINDOW_CODES, False)), np.float32)
        for _ in range(2):  # the first window has a shape of its own
            stream.push(mel, np.zeros(stream.noise_shape(mel), np.float32), False)

    def reset(self) -> None:
        super().reset()
        self.stream = WaveStream(self._vocoder)

    def process(self, item: Mel) -> Iterator[object]:
        self._begin(item.turn, item.seed)
        noise = self._rng.standard_normal(self.stream.noise_shape(item.mel), np.float32)
        samples = finite(self.stream.push(item.mel, noise, item.final), "the vocoder's output")
        if item.final:
            self.reset()
        yield Speech(samples=np.clip(samples, -1, 1), rate=OUTPUT_RATE, turn=item.turn, final=item.final)
