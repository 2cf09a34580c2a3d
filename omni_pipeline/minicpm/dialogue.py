"""The LLM's side of a duplex conversation: the prompt, the units, and the choice to listen or speak."""

from __future__ import annotations

import codecs
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from omni_pipeline.events import Decision, Floats
from omni_pipeline.inputs import Opening, Step
from omni_pipeline.llm.decoder import Output, Position
from omni_pipeline.llm.prefix import PrefixCache
from omni_pipeline.llm.tokenizer import Tokenizer, positions
from omni_pipeline.llm.vocabulary import Vocabulary
from omni_pipeline.llm.window import Window, require_context
from omni_pipeline.minicpm.prompts import duplex_prompt
from omni_pipeline.minicpm.samplers import TokenSampler
from omni_pipeline.runtime.batch import Computing
from omni_pipeline.runtime.stage import Interrupted, Lap
from omni_pipeline.settings import Settings

_SOUND_ROWS = 10
_PROMPT_CHUNK = 256  # other conversations' steps go between these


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
    aloud: bool = False  # a whole passage that is read aloud


class Dialogue:
    """One conversation. It decides, and leaves all arithmetic to the decoder and the sampler."""

    def __init__(self, cache: PrefixCache, tokenizer: Tokenizer, vocabulary: Vocabulary, sampler: TokenSampler) -> None:
        self.turn_open = False
        self._cache = cache
        self._window = Window(cache)
        self._tokenizer = tokenizer
        self._ids = vocabulary
        self._sampler = sampler
        self._listen = vocabulary["<|listen|>"]
        self._chunk_eos = vocabulary["<|chunk_eos|>"]
        self._turn_eos = vocabulary["<|turn_eos|>"]
        self._closers = {self._listen, self._chunk_eos, vocabulary["<|chunk_tts_eos|>"]}
        self._text = codecs.getincrementaldecoder("utf-8")("replace")
        self.prompt_length = 0
        self._units = 0
        self._turn = -1
        self._last_was_cut: Callable[[], bool] = lambda: False

    def open(self, opening: Opening, reference: Floats | None = None) -> Computing[None]:
        """Feed the system prompt, unless the cache begins with it already."""
        prompt = positions(self._tokenizer, duplex_prompt(self._ids, opening, reference))
        self.prompt_length = len(prompt)
        require_context(self._cache.capacity, len(prompt) + 1 + _SOUND_ROWS + _decoded(opening.settings))
        for chunk in self._cache.rewind(prompt, _PROMPT_CHUNK, logits=False):
            yield from self._cache.feed_chunk(chunk, logits=False)

    def count_positions(self, step: Step, embeddings: int) -> int:
        """What the unit takes beside the prompt, which never leaves. It is refused if that does not fit."""
        marks = 2  # `<unit>`, and the end of a turn that it may cut off
        count = marks + embeddings + len(self._tokenizer.tokenize(step.text)) + _decoded(step.settings)
        require_context(self._cache.capacity, self.prompt_length + count)
        return count

    def unit(self, step: Step, sound: Floats, pictures: Sequence[Sequence[Floats]]) -> Iterator[object]:
        """One second: yield its `Decision` and its `Words`. `pictures` holds each picture's overview and slices."""
        # If the open turn's speech has been discarded, this unit closes the turn and listens.
        interrupted = step.cut() or (self.turn_open and self._last_was_cut())
        forced = interrupted or step.force_listen or self._units < step.settings.force_listen_count
        if forced and self.turn_open and not interrupted:
            yield Interrupted()
        self._units += 1
        self._last_was_cut = step.cut
        unit = self._input(step, sound, pictures)
        if forced and self.turn_open:
            unit.append(self._turn_eos)
        self._window.begin_unit(len(unit) + _decoded(step.settings))
        if self.turn_open and not forced:  # the turn nearly always goes on, which saves a pass over the weights
            output = yield from self._window.feed_and_guess(unit, self._ids["<|speak|>"])
        else:
            output = yield from self._window.feed(unit, logits=not forced)
        yield Lap("prefill")
        if forced:
            self.turn_open = False
            self._text.reset()
            self._close(self._listen)
            yield Decision(state="listen", positions=self._window.length)
        else:
            yield from self._decode(step, output)

    def _input(self, step: Step, sound: Floats, pictures: Sequence[Sequence[Floats]]) -> list[Position]:
        ids = self._ids
        unit: list[Position] = [ids["<unit>"]]
        for overview, *slices in pictures:
            unit += [ids["<image>"], *overview, ids["</image>"]]
            for piece in slices:
                unit += [ids["<slice>"], *piece, ids["</slice>"]]
        unit.extend(sound)
        if step.text:
            unit += self._tokenizer.tokenize(step.text)
        return unit

    def _decode(self, step: Step, output: Output) -> Iterator[object]:
        settings = step.settings
        self._sampler.follow(settings.sampling)
        was_open = self.turn_open
        turn = self._turn if was_open else self._turn + 1
        tokens: list[int] = []
        hidden: list[Floats] = []
        spoken = b""
        closer = self._chunk_eos
        for index in range(settings.sampling.max_unit_tokens - 1):
            if step.cut():
                closer = self._chunk_eos if was_open or index else self._listen
                break
            token = self._sampler(output.logits)
            if token == self._listen and self.turn_open:
                token = self._ids["<|tts_bos|>"]
            if token in self._closers:
                closer = token
                break
            if index and _is_too_long(spoken + self._ids.piece(token), settings):
                break
            if len(tokens) >= settings.step_size and (was_open or spoken):
                yield Words(tuple(tokens), tuple(hidden), turn, settings, ends_unit=False)
                tokens, hidden = [], []
            self.turn_open = token != self._turn_eos
            output = yield from self._window.feed_token(token)
            if index:  # the first token is the decision to speak, whatever it spells
                tokens.append(token)
                hidden.append(output.hidden)
                spoken += self._ids.piece(token)
        self._close(closer)
        length = self._window.length
        if not (was_open or spoken):
            self.turn_open = False
            yield Decision(state="listen" if closer == self._listen else "idle", positions=length)
            return
        self._turn = turn
        text = self._text.decode(spoken, final=not self.turn_open)
        yield Decision(state="speak", text=text, turn=turn, positions=length, ends_turn=not self.turn_open)
        yield Words(tuple(tokens), tuple(hidden), turn, settings, ends_unit=True, ends_turn=not self.turn_open)

    def _close(self, token: int) -> None:
        self._window.hold([token, self._ids["</unit>"]])


def _is_too_long(text: bytes, settings: Settings) -> bool:
    """The Demo's cap on a unit's text. A part of a character counts as one."""
    return 0 < settings.sampling.max_unit_chars <= len(text.decode(errors="replace"))


def _decoded(settings: Settings) -> int:
    """The most positions that a unit takes after its input, `</unit>` included."""
    return settings.sampling.max_unit_tokens + 1
