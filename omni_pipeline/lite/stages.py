"""`lite`'s six stages, and the messages between them. Each imports its library after its thread is pinned."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import soxr

from omni_pipeline.events import INPUT_RATE, Decision, Floats, Frame, Heard, Speech
from omni_pipeline.framing import Framer
from omni_pipeline.lite.chat import Chat
from omni_pipeline.lite.llm_file import loadable_llm
from omni_pipeline.lite.models import Models, read_json
from omni_pipeline.lite.phrases import Phrases
from omni_pipeline.lite.playback import OUTPUT_RATE, Reply
from omni_pipeline.lite.turns import STEP, Began, Said, SpeechDetector, Utterances
from omni_pipeline.minicpm.vocabulary import Vocabulary
from omni_pipeline.runtime.placement import Placement
from omni_pipeline.runtime.stage import Drain, Interrupted, Lap, Stage
from omni_pipeline.sampling import finite, random_stream
from omni_pipeline.settings import Settings

_PAUSE_SAMPLES = OUTPUT_RATE // 10  # after each phrase
_MOST_PHONEMES = 1000  # in one phrase; only a run of digits or symbols comes near it


@dataclass(frozen=True)
class Utterance:
    samples: Floats
    reply: Reply | None  # None: the user's turn goes on


@dataclass(frozen=True)
class Question:
    text: str
    reply: Reply


@dataclass(frozen=True)
class Phrase:
    """Each stage from the LLM on fills in one more field."""

    reply: Reply
    index: int
    final: bool
    text: str
    phonemes: str = ""
    latent: Floats | None = None


class _LiteStage(Stage):
    def __init__(self, models: Models, settings: Settings) -> None:
        self._models, self._settings = models, settings


class VadStage(_LiteStage):
    """Hears every frame, so it also keeps the reply's clock and decides who has the floor."""

    def open(self, placement: Placement) -> None:
        self._detector = SpeechDetector(placement.threads)

    def warm_up(self) -> None:
        self._detector(np.zeros(STEP, np.float32))

    def reset(self) -> None:
        self._detector.reset()
        self._steps, self._utterances = Framer(STEP), Utterances()
        self._reply: Reply | None = None
        self._turns = 0

    def reply_open(self) -> bool:
        return self._utterances.talking or self._reply is not None

    def process(self, frame: Frame) -> Iterator[object]:
        shown = self._reply
        words = shown.play(len(frame.sound) * OUTPUT_RATE // INPUT_RATE) if shown else ""
        if shown and shown.over:
            self._reply = None
        found = [each for step in self._steps.add(Frame(frame.sound)) for each in self._listen(step.sound)]
        if self._reply and (frame.force_listen or Began() in found):
            self._reply.cut_off = True
            yield Interrupted(turn=self._reply.turn, heard_samples=self._reply.played)
            self._reply = None
        utterances = [self._utterance(each) for each in found if isinstance(each, Said)]
        shown = shown if words else self._reply
        yield Decision(state="speak", text=words, turn=shown.turn) if shown else Decision(state="listen")
        yield from utterances

    def interrupt(self) -> None:
        if self._reply:
            self._reply.cut_off = True
        self._reply = None

    def finish(self) -> Iterator[object]:
        yield from map(self._utterance, self._utterances.finish())

    def _listen(self, step: Floats) -> Iterator[Began | Said]:
        return self._utterances.add(step, self._detector(step))

    def _utterance(self, said: Said) -> Utterance:
        if not said.ends_turn:
            return Utterance(said.samples, None)
        self._reply = Reply(self._turns)
        self._turns += 1
        return Utterance(said.samples, self._reply)


class WhisperStage(_LiteStage):
    def open(self, placement: Placement) -> None:
        from omni_pipeline.backends.builtin.layers import bind
        from omni_pipeline.lite.whisper import Transcriber

        self._transcribe = Transcriber(self._models, bind(placement))

    def warm_up(self) -> None:
        self._transcribe.warm_up()
        self._transcribe(np.zeros(INPUT_RATE, np.float32))

    def reset(self) -> None:
        self._text = ""

    def process(self, utterance: Utterance) -> Iterator[object]:
        self._text += " " + self._transcribe(utterance.samples)
        if utterance.reply is None:
            return
        text, self._text = self._text.strip(), ""
        if any(character.isalnum() for character in text):
            yield Heard(text=text, turn=utterance.reply.turn)
            yield Question(text, utterance.reply)
        else:
            utterance.reply.made(0, final=True)


class ChatStage(_LiteStage):
    def open(self, placement: Placement) -> None:
        from omni_pipeline.backends.builtin.llama import LlamaDecoder

        file, settings = loadable_llm(self._models), self._settings
        self._vocabulary = Vocabulary(file)
        self._model = LlamaDecoder(file, placement, settings.context, settings.gpu_layers, settings.flash_attention)

    def warm_up(self) -> None:
        self._model.feed(self._model.embed([0]))

    def reset(self) -> None:
        self._chat = Chat(self._model, self._vocabulary, self._settings)

    def process(self, question: Question) -> Iterator[object]:
        reply, phrases = question.reply, Phrases()
        self._chat.ask(question.text, reply)
        yield Lap("prefill")
        for text in self._chat.answer(reply):
            if phrase := phrases.add(text):
                yield from self._say(Phrase(reply, phrases.count - 1, False, phrase))
                if phrases.count == 1:
                    yield Drain()  # the listener is waiting for this phrase, so it gets the CPUs to itself
        yield from self._say(Phrase(reply, phrases.count, True, phrases.rest))

    def close(self) -> None:
        if hasattr(self, "_model"):
            self._model.close()

    def _say(self, phrase: Phrase) -> Iterator[object]:
        if not self._settings.speech:
            phrase.reply.plan(phrase.text, 0)
            phrase.reply.made(0, phrase.final)
        elif not phrase.reply.cut_off:
            yield phrase


class PhonemeStage(_LiteStage):
    def open(self, placement: Placement) -> None:
        from omni_pipeline.lite.espeak import phonemes

        self._phonemes, self._voice = phonemes, read_json(self._models["voice_config"])["espeak"]["voice"]

    def warm_up(self) -> None:
        self._phonemes("Ready.", self._voice)

    def process(self, phrase: Phrase) -> Iterator[object]:
        yield replace(phrase, phonemes=self._phonemes(phrase.text, self._voice)[:_MOST_PHONEMES])


class FlowStage(_LiteStage):
    def open(self, placement: Placement) -> None:
        from omni_pipeline.lite.piper import FRAME_SAMPLES, PiperFlow

        self._flow = PiperFlow(self._models, placement.threads, random_stream(self._settings.seed, "noise"))
        self._frame_s = FRAME_SAMPLES / read_json(self._models["voice_config"])["audio"]["sample_rate"]

    def warm_up(self) -> None:
        self._flow("a " * 16, random_stream(0, "flow"))

    def process(self, phrase: Phrase) -> Iterator[object]:
        if not phrase.index:
            self._rng = random_stream(self._settings.seed, "flow", phrase.reply.turn)
        latent = finite(self._flow(phrase.phonemes, self._rng), "the flow's output") if phrase.phonemes else None
        frames = 0 if latent is None else latent.shape[1]
        phrase.reply.plan(phrase.text, round(frames * self._frame_s * OUTPUT_RATE) + _PAUSE_SAMPLES)
        yield replace(phrase, latent=latent)


class VocoderStage(_LiteStage):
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
