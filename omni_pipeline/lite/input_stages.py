"""`lite`'s modules and stages from sound to text. Each module imports its library once its thread is pinned."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator
from dataclasses import replace
from itertools import groupby
from typing import TYPE_CHECKING

import numpy as np

from omni_pipeline.events import INPUT_RATE, Decision, Floats, Frame, Heard
from omni_pipeline.inputs import Clip, Opening, Part, Request, Step
from omni_pipeline.lite.echo import EchoGuard
from omni_pipeline.lite.intent import has_words
from omni_pipeline.lite.items import CutIn, ForeignRequest, Look, Pause, Question, Utterance
from omni_pipeline.lite.models import Models
from omni_pipeline.lite.playback import OUTPUT_RATE, Reply
from omni_pipeline.lite.sight import Gaze
from omni_pipeline.lite.turns import STEP, Began, Said, SpeechDetector, SpeechModel, Utterances, spoken_pieces
from omni_pipeline.media.framing import Framer
from omni_pipeline.runtime.placement import Placement
from omni_pipeline.runtime.stage import Interrupted, Lap, Module, Stage

if TYPE_CHECKING:
    from omni_pipeline.lite.whisper import Transcript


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
        self._echo = EchoGuard()
        self._gaze = Gaze()
        self._pause: Pause | None = None  # the latest within the user's present turn
        self._latest: Step | None = None
        self._reply: Reply | None = None
        self._reply_age = 0  # samples of input
        self._cut_in: tuple[CutIn, Step] | None = None  # with the step in which the user began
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
        began = any(isinstance(each, Began) for each in found)
        if self._reply and (item.force_listen or began):
            yield Interrupted(turn=self._reply.turn, heard_samples=self._reply.played)
            self._cut_in = CutIn(self._reply, self._reply_age / INPUT_RATE), item
            self._reply = None
        if item.force_listen:
            self._cut_in = None
        if played:
            yield played
        elif self._reply and self._reply.begun:
            yield Decision(state="speak", turn=self._reply.turn)
        else:
            yield Decision(state="listen")
        yield from self._hand_on([each for each in found if isinstance(each, Said)], item, began)
        yield from (each for each in found if isinstance(each, Pause))

    def finish(self) -> Iterator[object]:
        if self._latest:
            yield from self._hand_on(list(self._utterances.finish()), self._latest, began=False)

    def _play(self, samples: int) -> Decision | None:
        """Move the reply on by this much input. Return the words that are heard meanwhile, if there are any."""
        reply = self._reply
        if reply is None:
            return None
        self._reply_age += samples
        words = "" if reply.cut_off else reply.play(samples * OUTPUT_RATE // INPUT_RATE)
        if reply.over:
            self._reply = None
        return Decision(state="speak", text=words, turn=reply.turn) if words else None

    def _listen(self, sound: Floats) -> Iterator[Began | Said | Pause]:
        playing = self._reply is not None and self._reply.played > 0
        for step in self._steps.add(Frame(sound)):
            may_begin = self._echo.admits(step.sound, playing=playing)
            yield from self._utterances.add(step.sound, self._detector(step.sound), may_begin)
            if self._pause and self._utterances.voiced:
                self._pause.superseded = True
            if (samples := self._utterances.early()) is not None:
                self._pause = Pause(samples)
                yield self._pause

    def _hand_on(self, pieces: list[Said], step: Step, began: bool) -> Iterator[Look | Utterance]:
        ended = any(said.ends_turn for said in pieces)
        if look := self._gaze.add(step, began=began, speaking=began or self._utterances.voiced, ended=ended):
            yield look
        for said in pieces:
            self._echo.learn(said.samples)
            yield self._end_turn(said, step) if said.ends_turn else Utterance(said.samples, None, step.settings)

    def _end_turn(self, said: Said, step: Step) -> Utterance:
        self._reply = Reply(self._turns, step.cut)
        self._reply_age = 0
        self._pause = None
        self._turns += 1
        cut_in = None
        if self._cut_in and not self._cut_in[1].cut():  # a reply that has been cancelled since must not go on
            cut_in = self._cut_in[0]
        self._cut_in = None
        return Utterance(said.samples, self._reply, step.settings, cut_in)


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
        for kind, group in groupby(_sound_after_pictures(parts), type):
            if kind is not Clip:
                kept += group
            elif role != "system":
                sound = np.concatenate([part.samples for part in group if isinstance(part, Clip)])
                pieces = yield from spoken_pieces(self._model, sound)
                kept += map(Clip, pieces)
        return tuple(kept)


def _sound_after_pictures(parts: tuple[Part, ...]) -> list[Part]:
    """A video's pictures cut its sound into seconds, and so its words in two. This puts each together."""
    ordered: list[Part] = []
    for in_video, group in groupby(parts, lambda part: not isinstance(part, str) and part.in_video):
        ordered += sorted(group, key=lambda part: in_video and isinstance(part, Clip))
    return ordered


class WhisperModule(Module):
    def __init__(self, models: Models, placement: Placement) -> None:
        from omni_pipeline.backends.builtin.layers import bind
        from omni_pipeline.lite.whisper import Transcriber

        self._transcribe = Transcriber(models, bind(placement))

    def warm_up(self) -> None:
        self._transcribe.warm_up()
        self._transcribe(np.zeros(INPUT_RATE, np.float32))

    def new_stage(self, opening: Opening, seat: int) -> Stage:
        return WhisperStage(self._transcribe.hear)


class WhisperStage(Stage):
    def __init__(self, hear: Callable[[Floats], Transcript]) -> None:
        self._hear = hear
        self._pieces: list[Transcript] = []  # of the user's turn so far
        self._early: tuple[Floats, Transcript] | None = None  # of the latest pause

    def process(self, item: Opening | Pause | Utterance | Request) -> Iterator[object]:
        if isinstance(item, Pause):
            if not item.superseded:
                self._early = item.samples, self._hear(item.samples)
        elif isinstance(item, Utterance):
            yield from self._utterance(item)
        elif isinstance(item, Request):
            yield from self._request(item)
        else:
            yield item

    def _request(self, request: Request) -> Iterator[Heard | Request]:
        messages = []
        transcripts: list[Transcript] = []
        for role, parts in request.messages:
            written: list[Part] = []
            transcripts = []
            for part in parts:
                if isinstance(part, Clip):
                    transcripts.append(self._hear(part.samples))
                    written.append(transcripts[-1].text)
                    yield Heard(text=transcripts[-1].text, turn=request.turn)
                else:
                    written.append(part)
            messages.append((role, tuple(written)))
        request = replace(request, messages=tuple(messages))
        yield request if _in_english(transcripts) else ForeignRequest(**vars(request))

    def _utterance(self, utterance: Utterance) -> Iterator[Heard | Question]:
        early, self._early = self._early, None
        if early and np.array_equal(early[0], utterance.samples):
            self._pieces.append(early[1])
        else:
            self._pieces.append(self._hear(utterance.samples))
        if utterance.reply is None:
            return
        pieces, self._pieces = self._pieces, []
        text = " ".join(piece.text for piece in pieces).strip()
        if has_words(text):
            yield Heard(text=text, turn=utterance.reply.turn)
        yield Question(
            text,
            utterance.reply,
            utterance.settings,
            cut_in=utterance.cut_in,
            picture=utterance.picture,
            english=_in_english(pieces),
            confidence=max(piece.confidence for piece in pieces),
        )


def _in_english(pieces: list[Transcript]) -> bool:
    """Unless all that has words is in another language."""
    languages = {piece.language for piece in pieces if has_words(piece.text)}
    return not languages or "en" in languages
