"""The LLM's side of a duplex conversation: the prompt, the units, and the choice to listen or speak."""

from __future__ import annotations

import codecs
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from omni_pipeline.events import Decision, Floats
from omni_pipeline.inputs import Opening, Step
from omni_pipeline.llm.prefix import PrefixCache, positions
from omni_pipeline.llm.sampling import finite
from omni_pipeline.llm.vocabulary import Vocabulary
from omni_pipeline.llm.window import Window
from omni_pipeline.minicpm.prompts import duplex_prompt
from omni_pipeline.minicpm.samplers import TokenSampler
from omni_pipeline.runtime.stage import Interrupted, Lap
from omni_pipeline.settings import Settings

_SOUND_ROWS = 10


@dataclass(frozen=True)
class Words:
    """Tokens for the TTS, each with the hidden state that feeding it produced."""

    tokens: tuple[int, ...]
    hidden: tuple[Floats, ...]
    turn: int
    settings: Settings
    ends_unit: bool
    ends_turn: bool = False
    in_chat: bool = False


class Dialogue:
    """One conversation. It decides, and leaves all arithmetic to the model and the sampler."""

    def __init__(self, cache: PrefixCache, vocabulary: Vocabulary, sampler: TokenSampler, opening: Opening) -> None:
        """Feed the system prompt, unless the cache begins with it already."""
        self._model, self._ids, self._sampler = cache.model, vocabulary, sampler
        self._listen, self._chunk_eos = vocabulary["<|listen|>"], vocabulary["<|chunk_eos|>"]
        self._turn_eos = vocabulary["<|turn_eos|>"]
        self._closers = {self._listen, self._chunk_eos, vocabulary["<|chunk_tts_eos|>"]}
        prompt = positions(cache.model, duplex_prompt(vocabulary, opening))
        self._window = Window(cache, len(prompt))
        self._window.require(1 + _SOUND_ROWS + _decoded(opening.settings))
        list(cache.load(prompt, len(prompt), logits=False))
        self._text = codecs.getincrementaldecoder("utf-8")("replace")
        self._units = 0
        self._turn = -1
        self._cut_off = False
        self.turn_open = False

    def interrupt(self) -> None:
        """The open turn's speech was discarded, so the next unit closes it and listens."""
        self._cut_off = self.turn_open

    def unit(
        self, step: Step, sound: Floats, pictures: Sequence[Sequence[Floats]]
    ) -> Iterator[Lap | Interrupted | Decision | Words]:
        """One second. `pictures` holds each picture's overview and slices."""
        interrupted = self._cut_off or step.cut()
        forced = interrupted or step.force_listen or self._units < step.settings.force_listen_count
        if forced and self.turn_open and not interrupted:
            yield Interrupted()
        self._units += 1
        self._cut_off = False
        self._prefill(step, sound, pictures, forced)
        yield Lap("prefill")
        if forced:
            self.turn_open = False
            self._text.reset()
            self._close(self._listen)
            yield Decision(state="listen", positions=self._window.positions)
        else:
            yield from self._decode(step)

    def _prefill(self, step: Step, sound: Floats, pictures: Sequence[Sequence[Floats]], forced: bool) -> None:
        parts = [self._rows("<unit>")]
        for overview, *slices in pictures:
            parts += [self._rows("<image>"), overview, self._rows("</image>")]
            for piece in slices:
                parts += [self._rows("<slice>"), piece, self._rows("</slice>")]
        parts.append(sound)
        if step.text:
            parts.append(self._model.embed(self._model.tokenize(step.text)))
        if forced and self.turn_open:
            parts.append(self._rows("<|turn_eos|>"))
        self._window.begin_unit(sum(map(len, parts)) + _decoded(step.settings))
        self._window.feed(np.concatenate(parts), logits=not forced)

    def _decode(self, step: Step) -> Iterator[Decision | Words]:
        model, settings, was_open = self._model, step.settings, self.turn_open
        self._sampler.follow(settings.sampling)
        turn = self._turn if was_open else self._turn + 1
        tokens: list[int] = []
        hidden: list[Floats] = []
        spoken = b""
        closer = self._chunk_eos
        for index in range(settings.sampling.max_unit_tokens - 1):
            if step.cut():
                closer = self._chunk_eos if was_open or index else self._listen
                break
            token = self._sampler(model.logits())
            if token == self._listen and self.turn_open:
                token = self._ids["<|tts_bos|>"]
            if token in self._closers:
                closer = token
                break
            if len(tokens) >= settings.step_size and (was_open or spoken):
                yield Words(tuple(tokens), tuple(hidden), turn, settings, ends_unit=False)
                tokens, hidden = [], []
            self.turn_open = token != self._turn_eos
            self._window.feed(model.embed([token]), hidden=True)
            if index:  # the first token is the decision to speak, whatever it spells
                tokens.append(token)
                hidden.append(finite(model.hidden(), "the LLM's hidden state"))
                spoken += self._ids.piece(token)
        self._close(closer)
        length = self._window.positions
        if not (was_open or spoken):
            self.turn_open = False
            yield Decision(state="listen" if closer == self._listen else "idle", positions=length)
            return
        self._turn = turn
        text = self._text.decode(spoken, final=not self.turn_open)
        yield Decision(state="speak", text=text, turn=turn, positions=length, ends_turn=not self.turn_open)
        yield Words(tuple(tokens), tuple(hidden), turn, settings, ends_unit=True, ends_turn=not self.turn_open)

    def _close(self, token: int) -> None:
        self._window.hold(self._model.embed([token, self._ids["</unit>"]]))

    def _rows(self, name: str) -> Floats:
        return self._model.embed([self._ids[name]])


def _decoded(settings: Settings) -> int:
    """The most positions that a unit takes after its input, `</unit>` included."""
    return settings.sampling.max_unit_tokens + 1
