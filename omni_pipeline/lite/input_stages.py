"""`lite`'s modules and stages from sound to text. Each module imports its library once its thread is pinned."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, replace
from itertools import groupby

import numpy as np

from omni_pipeline.events import INPUT_RATE, Decision, Floats, Frame, Heard
from omni_pipeline.inputs import Clip, Opening, Part, Request, Step
from omni_pipeline.lite.models import Models
from omni_pipeline.lite.playback import OUTPUT_RATE, Reply
from omni_pipeline.lite.turns import STEP, Began, Said, SpeechDetector, SpeechModel, Utterances, spoken_pieces
from omni_pipeline.media.framing import Framer
from omni_pipeline.runtime.placement import Placement
from omni_pipeline.runtime.stage import Interrupted, Lap, Module, Stage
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


class VadModule(Module):
    def __init__(self, placement: Placement) -> None:
        self._model = SpeechModel(placement.threads)

    def warm_up(self) -> None:
        SpeechDetector(self._model)(np.zeros(STEP, np.float32))

    def new_stage(self, opening: Opening, seat: int) -> Stage:
        return VadStage(self._model) if opening.duplex else ClipStage(self._model)


class VadStage(Stage):
    """Hears every frame of a duplex conversation, so it also keeps the reply's clock and decides who has the floor."""

    def __init__(self, model: SpeechModel) -> None:
        self._detector = SpeechDetector(model)
        self._steps = Framer(STEP)
        self._utterances = Utterances()
        self._latest: Step | None = None
        self._reply: Reply | None = None
        self._turns = 0

    def reply_open(self) -> bool:
        return self._utterances.talking or (self._reply is not None and not self._reply.cut_off)

    def process(self, item: Opening | Step) -> Iterator[object]:
        if isinstance(item, Opening):
            yield item
            return
        self._latest = item
        played = self._play(len(item.sound))
        found = list(self._listen(item.sound))
        if self._reply and (item.force_listen or Began() in found):
            yield Interrupted(turn=self._reply.turn, heard_samples=self._reply.played)
            self._reply = None
        utterances = [self._utterance(each, item) for each in found if isinstance(each, Said)]
        if played:
            yield played
        elif self._reply:
            yield Decision(state="speak", turn=self._reply.turn)
        else:
            yield Decision(state="listen")
        yield from utterances

    def finish(self) -> Iterator[object]:
        if self._latest:
            for said in self._utterances.finish():
                yield self._utterance(said, self._latest)

    def _play(self, samples: int) -> Decision | None:
        """Move the reply on by this much input. Return the words that are heard meanwhile, if there are any."""
        reply = self._reply
        if reply is None:
            return None
        words = "" if reply.cut_off else reply.play(samples * OUTPUT_RATE // INPUT_RATE)
        if reply.over:
            self._reply = None
        return Decision(state="speak", text=words, turn=reply.turn) if words else None

    def _listen(self, sound: Floats) -> Iterator[Began | Said]:
        for step in self._steps.add(Frame(sound)):
            yield from self._utterances.add(step.sound, self._detector(step.sound))

    def _utterance(self, said: Said, step: Step) -> Utterance:
        if not said.ends_turn:
            return Utterance(said.samples, None, step.settings)
        self._reply = Reply(self._turns, step.cut)
        self._turns += 1
        return Utterance(said.samples, self._reply, step.settings)


class ClipStage(Stage):
    """Cuts the clips of a turn-based chat down to their speech."""

    def __init__(self, model: SpeechModel) -> None:
        self._model = model

    def process(self, item: Opening | Request) -> Iterator[object]:
        if isinstance(item, Request):
            messages = []
            for role, parts in item.messages:
                speech = yield from self._speech(role, parts)
                messages.append((role, speech))
            item = replace(item, messages=tuple(messages))
        yield item

    def _speech(self, role: str, parts: tuple[Part, ...]) -> Generator[Lap, None, tuple[Part, ...]]:
        """Neighbouring clips count as one. A system message's clip is a voice to copy, and is left out."""
        kept: list[Part] = []
        for kind, group in groupby(parts, type):
            if kind is not Clip:
                kept += group
            elif role != "system":
                sound = np.concatenate([part.samples for part in group if isinstance(part, Clip)])
                pieces = yield from spoken_pieces(self._model, sound)
                kept += map(Clip, pieces)
        return tuple(kept)


class WhisperModule(Module):
    def __init__(self, models: Models, placement: Placement) -> None:
        from omni_pipeline.backends.builtin.layers import bind
        from omni_pipeline.lite.whisper import Transcriber

        self._transcribe = Transcriber(models, bind(placement))

    def warm_up(self) -> None:
        self._transcribe.warm_up()
        self._transcribe(np.zeros(INPUT_RATE, np.float32))

    def new_stage(self, opening: Opening, seat: int) -> Stage:
        return WhisperStage(self._transcribe)


class WhisperStage(Stage):
    def __init__(self, transcribe: Callable[[Floats], str]) -> None:
        self._transcribe = transcribe
        self._text = ""  # of the user's turn so far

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
        text = self._text.strip()
        self._text = ""
        if any(character.isalnum() for character in text):
            yield Heard(text=text, turn=utterance.reply.turn)
            yield Question(text, utterance.reply, utterance.settings)
        else:
            utterance.reply.made(0, final=True)
