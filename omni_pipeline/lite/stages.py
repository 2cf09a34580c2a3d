"""`lite`'s stages from sound to text, and the messages between them. Each imports its library once it is pinned."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import groupby

import numpy as np

from omni_pipeline.events import INPUT_RATE, Decision, Floats, Frame, Heard, Text
from omni_pipeline.inputs import Clip, Opening, Part, Request, Step
from omni_pipeline.lite.chat import SYSTEM_PROMPT, Chat
from omni_pipeline.lite.llm_file import loadable_llm
from omni_pipeline.lite.phrases import Phrases
from omni_pipeline.lite.playback import OUTPUT_RATE, Reply
from omni_pipeline.lite.speech_stages import LiteStage, Phrase
from omni_pipeline.lite.turns import STEP, Began, Said, SpeechDetector, SpeechModel, Utterances, spoken_pieces
from omni_pipeline.llm.history import History
from omni_pipeline.llm.layout import ChatMl, plain_instruction, text_entries
from omni_pipeline.llm.prefix import PrefixCache
from omni_pipeline.llm.vocabulary import Vocabulary
from omni_pipeline.media.framing import Framer
from omni_pipeline.recipes.recipe import llm_options
from omni_pipeline.runtime.placement import Placement
from omni_pipeline.runtime.stage import Drain, Interrupted, Lap
from omni_pipeline.settings import Settings


@dataclass(frozen=True)
class Utterance:
    samples: Floats
    reply: Reply | None  # None: the user's turn goes on
    settings: Settings


@dataclass(frozen=True)
class Question:
    text: str
    reply: Reply
    settings: Settings


class VadStage(LiteStage):
    """Hears every frame, so it also keeps the reply's clock and decides who has the floor."""

    def open(self, placement: Placement) -> None:
        self._model = SpeechModel(placement.threads)

    def warm_up(self) -> None:
        SpeechDetector(self._model)(np.zeros(STEP, np.float32))

    def reset(self) -> None:
        self._detector = SpeechDetector(self._model)
        self._steps, self._utterances = Framer(STEP), Utterances()
        self._reply: Reply | None = None
        self._turns = 0

    def reply_open(self) -> bool:
        return self._utterances.talking or self._reply is not None

    def process(self, item: Opening | Step | Request) -> Iterator[object]:
        if isinstance(item, Step):
            yield from self._hear(item)
        elif isinstance(item, Request):
            yield replace(
                item, messages=tuple((role, tuple(self._speech(role, parts))) for role, parts in item.messages)
            )
        else:
            yield item

    def interrupt(self) -> None:
        if self._reply:
            self._reply.cut()
        self._reply = None

    def finish(self) -> Iterator[object]:
        yield from map(self._utterance, self._utterances.finish())

    def _speech(self, role: str, parts: tuple[Part, ...]) -> Iterator[Part]:
        """The parts, with each run of clips cut down to its speech. A system message's clip is a voice to copy."""
        for _, group in groupby(parts, type):
            run = list(group)
            if not (sounds := [part.samples for part in run if isinstance(part, Clip)]):
                yield from run
            elif role != "system":
                yield from map(Clip, spoken_pieces(self._model, np.concatenate(sounds)))

    def _hear(self, frame: Step) -> Iterator[object]:
        self._frame = frame
        shown = self._reply
        words = shown.play(len(frame.sound) * OUTPUT_RATE // INPUT_RATE) if shown else ""
        if shown and shown.over:
            self._reply = None
        found = [each for step in self._steps.add(Frame(frame.sound)) for each in self._listen(step.sound)]
        if self._reply and (frame.force_listen or Began() in found):
            self._reply.cut()
            yield Interrupted(turn=self._reply.turn, heard_samples=self._reply.played)
            self._reply = None
        utterances = [self._utterance(each) for each in found if isinstance(each, Said)]
        shown = shown if words else self._reply
        yield Decision(state="speak", text=words, turn=shown.turn) if shown else Decision(state="listen")
        yield from utterances

    def _listen(self, step: Floats) -> Iterator[Began | Said]:
        return self._utterances.add(step, self._detector(step))

    def _utterance(self, said: Said) -> Utterance:
        if not said.ends_turn:
            return Utterance(said.samples, None, self._frame.settings)
        self._reply = Reply(self._turns, self._frame.cut)
        self._turns += 1
        return Utterance(said.samples, self._reply, self._frame.settings)


class WhisperStage(LiteStage):
    def open(self, placement: Placement) -> None:
        from omni_pipeline.backends.builtin.layers import bind
        from omni_pipeline.lite.whisper import Transcriber

        self._transcribe = Transcriber(self._models, bind(placement))

    def warm_up(self) -> None:
        self._transcribe.warm_up()
        self._transcribe(np.zeros(INPUT_RATE, np.float32))

    def reset(self) -> None:
        self._text = ""

    def process(self, item: Opening | Utterance | Request) -> Iterator[object]:
        if isinstance(item, Utterance):
            yield from self._utterance(item)
        elif isinstance(item, Request):
            yield from self._request(item)
        else:
            yield item

    def _request(self, request: Request) -> Iterator[Heard | Request]:
        messages = []
        for role, parts in request.messages:
            texts = []
            for part in parts:
                if isinstance(part, str):
                    texts.append(part)
                elif isinstance(part, Clip):
                    texts.append(self._transcribe(part.samples).strip())
                    yield Heard(text=texts[-1], turn=request.turn)
            messages.append((role, tuple(texts)))
        yield replace(request, messages=tuple(messages))

    def _utterance(self, utterance: Utterance) -> Iterator[object]:
        self._text += " " + self._transcribe(utterance.samples)
        if utterance.reply is None:
            return
        text, self._text = self._text.strip(), ""
        if any(character.isalnum() for character in text):
            yield Heard(text=text, turn=utterance.reply.turn)
            yield Question(text, utterance.reply, utterance.settings)
        else:
            utterance.reply.made(0, final=True)


class ChatStage(LiteStage):
    def open(self, placement: Placement) -> None:
        from omni_pipeline.backends.builtin.llama import LlamaDecoder

        file = loadable_llm(self._models)
        self._vocabulary = Vocabulary(file)
        self._model = LlamaDecoder(file, placement, *llm_options(self._settings))

    def warm_up(self) -> None:
        self._model.feed(self._model.embed([0]))
        self._cache = PrefixCache(self._model)

    def process(self, item: Opening | Question | Request) -> Iterator[object]:
        with self._cache.cleared_on_failure():
            if isinstance(item, Opening):
                self._begin(item)
            else:
                yield from self._answer(item) if isinstance(item, Question) else self._reply(item)

    def close(self) -> None:
        if hasattr(self, "_model"):
            self._model.close()

    def _begin(self, opening: Opening) -> None:
        if opening.duplex:
            self._cache.clear()  # duplex keeps its own account of the model's cache
            self._chat = Chat(self._model, self._vocabulary, plain_instruction(opening, SYSTEM_PROMPT))
        else:
            layout = ChatMl(self._model, self._vocabulary, plain_instruction(opening, SYSTEM_PROMPT))
            self._history = History(self._cache, layout)

    def _answer(self, question: Question) -> Iterator[object]:
        script = _Script(question.reply, question.settings)
        self._chat.ask(question.text, question.reply)
        yield Lap("prefill")
        for text in self._chat.answer(question.reply, question.settings):
            yield from script.add(text)
        yield from script.end()

    def _reply(self, request: Request) -> Iterator[object]:
        script = _Script(Reply(request.turn, request.cut), request.settings)
        for result in self._history.answer(request, text_entries(request)):
            yield result
            if isinstance(result, Text):
                yield from script.add(result.text)
                if result.final and script.begun:
                    yield from script.end()


class _Script:
    """Hands one reply's text on for speech, a phrase at a time."""

    def __init__(self, reply: Reply, settings: Settings) -> None:
        self._reply, self._settings, self._phrases = reply, settings, Phrases()

    @property
    def begun(self) -> bool:
        return bool(self._phrases.count or self._phrases.rest.strip())

    def add(self, text: str) -> Iterator[Phrase | Drain]:
        if phrase := self._phrases.add(text):
            yield from self._say(self._phrases.count - 1, False, phrase)
            yield Drain()  # the listener needs this phrase before the next, so it gets the CPUs to itself

    def end(self) -> Iterator[Phrase]:
        return self._say(self._phrases.count, True, self._phrases.rest)

    def _say(self, index: int, final: bool, text: str) -> Iterator[Phrase]:
        if not self._settings.speech:
            self._reply.plan(text, 0)
            self._reply.made(0, final)
        elif not self._reply.cut_off:
            yield Phrase(self._reply, self._settings.seed, index, final, text)
