"""The modules and stages that turn the LLM's words into sound. Each stage has state only during a turn."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from omni_pipeline.events import Floats, Speech
from omni_pipeline.inputs import Opening
from omni_pipeline.llm.decoder import Feed
from omni_pipeline.llm.sampling import finite, random_stream
from omni_pipeline.llm.seat import Seat
from omni_pipeline.minicpm.bundle import MEL_BINS, Bundle
from omni_pipeline.minicpm.dialogue import Words
from omni_pipeline.minicpm.interfaces import Backend, CodeWindow, Flow, Vocoder, close_network
from omni_pipeline.minicpm.speaker import MOST_PASSAGE_CODES, Conditioner, Speaker
from omni_pipeline.minicpm.token2wav import OUTPUT_RATE, SILENCE_CODE, WINDOW_CODES, CodeBuffer, WaveStream, mel_frames
from omni_pipeline.minicpm.voice_file import voice_temperature
from omni_pipeline.runtime.batch import Call, batched
from omni_pipeline.runtime.placement import Placement
from omni_pipeline.runtime.stage import Lap, Module, Stage
from omni_pipeline.weights.gguf_file import GgufFile

_SILENT_WINDOW = np.zeros((MEL_BINS, mel_frames(WINDOW_CODES, final=False)), np.float32)


@dataclass(frozen=True)
class Codes:
    codes: list[int]
    turn: int
    seed: int
    ends_turn: bool
    aloud: bool = False


@dataclass(frozen=True)
class Mel:
    mel: Floats
    turn: int
    seed: int
    final: bool


class TtsModule(Module):
    def __init__(self, backend: Backend, bundle: Bundle, placement: Placement) -> None:
        self.conditioner = Conditioner(bundle)
        self.decoder = backend.tts(bundle, placement)

    def warm_up(self) -> None:
        self.decoder.step([Feed(0, [self.conditioner.audio_bos] * 4)])
        self.decoder.step([Feed(0, [SILENCE_CODE])])

    def new_stage(self, opening: Opening, seat: int) -> Stage:
        return TtsStage(Seat(self.decoder, seat), self.conditioner)

    def close(self) -> None:
        self.decoder.close()


class TtsStage(Stage):
    def __init__(self, seat: Seat, conditioner: Conditioner) -> None:
        self._seat = seat
        self._conditioner = conditioner
        self._speaker: Speaker | None = None
        seat.clear()

    def process(self, words: Words) -> Iterator[object]:
        seed, sampling = words.settings.seed, words.settings.sampling
        if self._speaker is None:
            self._speaker = Speaker(self._seat, self._conditioner, random_stream(seed, "tts", words.turn))
        speaker = self._speaker
        condition = self._conditioner(words.tokens, words.hidden)
        if words.aloud:
            for result in speaker.recite(condition, True, sampling, MOST_PASSAGE_CODES):
                yield result if isinstance(result, Call) else Codes(result, words.turn, seed, False, aloud=True)
            yield self._hand_on(speaker.rest_of_recital(), words)
        elif words.in_chat:
            for result in speaker.recite(condition, words.ends_turn, sampling):
                yield result if isinstance(result, Call) else Codes(result, words.turn, seed, ends_turn=False)
            if words.ends_turn:
                yield self._hand_on(speaker.rest_of_recital(), words)
        elif words.ends_unit:
            codes = yield from speaker.speak(condition, words.ends_turn, sampling)
            yield Lap("codes", speaker.codes_drawn)
            yield self._hand_on(codes, words)
        else:
            yield from speaker.read(condition, sampling)

    def _hand_on(self, codes: list[int], words: Words) -> Codes:
        if words.ends_turn or words.aloud:  # each passage starts from an empty seat
            self._speaker = None
            self._seat.clear()
        return Codes(codes, words.turn, words.settings.seed, words.ends_turn, words.aloud)


class FlowModule(Module):
    def __init__(self, backend: Backend, bundle: Bundle, placement: Placement) -> None:
        self.flow = backend.flow(bundle, placement)
        self._own_voice = bundle["prompt_cache"]
        self._voices: dict[int, GgufFile | None] = {}  # of the seats that have had another voice than that

    def warm_up(self) -> None:
        self.flow.run([CodeWindow(0, [SILENCE_CODE] * WINDOW_CODES, _SILENT_WINDOW, final=False)])

    def new_stage(self, opening: Opening, seat: int) -> Stage:
        voice = opening.prompt_cache or self._own_voice
        if self._voices.get(seat, self._own_voice) is not voice:
            self._voices[seat] = None  # unknown, should this fail
            self.flow.use(seat, voice)
            self._voices[seat] = voice
        return FlowStage(self.flow, seat, voice_temperature(voice))

    def close(self) -> None:
        close_network(self.flow)


class FlowStage(Stage):
    def __init__(self, flow: Flow, seat: int, temperature: float) -> None:
        self._flow = flow
        self._seat = seat
        self._temperature = temperature
        self._turn: tuple[Codes, CodeBuffer, np.random.Generator] | None = None  # with its first codes
        flow.clear(seat)

    def process(self, item: Codes) -> Iterator[object]:
        if self._turn is None:
            self._turn = item, CodeBuffer(item.aloud), random_stream(item.seed, "flow", item.turn)
        _, buffer, rng = self._turn
        for codes, final in buffer.add(item.codes, item.ends_turn):
            noise = rng.standard_normal((MEL_BINS, mel_frames(len(codes), final)), np.float32) * self._temperature
            mel = yield from batched(self._flow.run, CodeWindow(self._seat, codes, noise, final))
            if final:
                self._turn = None
                self._flow.clear(self._seat)  # now, so that the next turn's first window does not wait for it
            yield Mel(finite(mel, "the flow's output"), item.turn, item.seed, final)

    def finish(self) -> Iterator[object]:
        if self._turn is not None:
            first, _, _ = self._turn
            yield from self.process(Codes([], first.turn, first.seed, ends_turn=True))


class VocoderModule(Module):
    def __init__(self, backend: Backend, bundle: Bundle, placement: Placement) -> None:
        self.vocoder = backend.vocoder(bundle, placement)

    def warm_up(self) -> None:
        stream = WaveStream(self.vocoder)
        for _ in range(2):  # the first window has a shape of its own
            stream.push(_SILENT_WINDOW, np.zeros(stream.noise_shape(_SILENT_WINDOW), np.float32), final=False)

    def new_stage(self, opening: Opening, seat: int) -> Stage:
        return VocoderStage(self.vocoder)

    def close(self) -> None:
        close_network(self.vocoder)


class VocoderStage(Stage):
    def __init__(self, vocoder: Vocoder) -> None:
        self._vocoder = vocoder
        self._turn: tuple[WaveStream, np.random.Generator] | None = None

    def process(self, item: Mel) -> Iterator[object]:
        if self._turn is None:
            self._turn = WaveStream(self._vocoder), random_stream(item.seed, "vocoder", item.turn)
        stream, rng = self._turn
        noise = rng.standard_normal(stream.noise_shape(item.mel), np.float32)
        samples = finite(stream.push(item.mel, noise, item.final), "the vocoder's output")
        if item.final:
            self._turn = None
        yield Speech(samples=np.clip(samples, -1, 1), rate=OUTPUT_RATE, turn=item.turn, final=item.final)
