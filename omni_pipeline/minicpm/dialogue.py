"""The LLM's side of a duplex conversation: the prompt, the units, and the choice to listen or speak."""

from __future__ import annotations

import codecs
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from omni_pipeline.events import Decision, Floats
from omni_pipeline.minicpm.interfaces import LanguageModel
from omni_pipeline.minicpm.vocabulary import Vocabulary
from omni_pipeline.minicpm.window import Window
from omni_pipeline.runtime.stage import Interrupted, Lap
from omni_pipeline.sampling import finite
from omni_pipeline.settings import Settings

SYSTEM_PROMPT = "Streaming Omni Conversation."
_SOUND_ROWS = 10


@dataclass(frozen=True)
class Words:
    """Tokens for the TTS, each with the hidden state that feeding it produced."""

    tokens: tuple[int, ...]
    hidden: tuple[Floats, ...]
    turn: int
    ends_unit: bool
    ends_turn: bool = False


class Dialogue:
    """One conversation. It decides, and leaves all arithmetic to the model and the sampler."""

    def __init__(
        self, model: LanguageModel, vocabulary: Vocabulary, sample: Callable[[Floats], int], settings: Settings
    ) -> None:
        self._model, self._ids, self._sample, self._settings = model, vocabulary, sample, settings
        self._listen, self._chunk_eos = vocabulary["<|listen|>"], vocabulary["<|chunk_eos|>"]
        self._turn_eos = vocabulary["<|turn_eos|>"]
        self._closers = {self._listen, self._chunk_eos, vocabulary["<|chunk_tts_eos|>"]}
        self._unit_tokens = settings.sampling.max_unit_tokens + 1  # with </unit>
        self._window = Window(model)
        self._text = codecs.getincrementaldecoder("utf-8")("replace")
        self._units = 0
        self._turn = -1
        self._cut_off = False
        self.turn_open = False

    def begin(self, voice: Floats | None) -> None:
        """Feed the system prompt. The settings' text is tokenized as text, never as markup."""
        model, settings = self._model, self._settings
        instruction = SYSTEM_PROMPT if settings.system_prompt is None else settings.system_prompt
        after = model.embed(model.tokenize(settings.assistant_prompt))
        parts = [self._rows("<|im_start|>")]
        if voice is None:
            parts += [model.embed(model.tokenize(f"system\n{instruction}" + "\n" * bool(len(after))))]
        else:
            parts += [model.embed(model.tokenize(f"system\n{instruction}\n"))]
            parts += [self._rows("<|audio_start|>"), voice, self._rows("<|audio_end|>")]
        rows = np.concatenate([*parts, after, self._rows("<|im_end|>")])
        self._window.require(len(rows) + 1 + _SOUND_ROWS + self._unit_tokens)
        self._window.feed(rows, logits=False)

    def interrupt(self) -> None:
        """The open turn's speech was discarded, so the next unit closes it and listens."""
        self._cut_off = self.turn_open

    def unit(
        self, sound: Floats, pictures: Sequence[Sequence[Floats]], force_listen: bool
    ) -> Iterator[Lap | Interrupted | Decision | Words]:
        """One second. `pictures` holds each picture's overview and slices."""
        if force_listen and self.turn_open and not self._cut_off:
            yield Interrupted()
        forced = force_listen or self._cut_off or self._units < self._settings.force_listen_count
        self._units += 1
        self._cut_off = False
        self._prefill(sound, pictures, forced)
        yield Lap("prefill")
        if forced:
            self.turn_open = False
            self._text.reset()
            self._close(self._listen)
            yield Decision(state="listen", positions=self._window.positions)
        else:
            yield from self._decode()

    def _prefill(self, sound: Floats, pictures: Sequence[Sequence[Floats]], forced: bool) -> None:
        parts = [self._rows("<unit>")]
        for overview, *slices in pictures:
            parts += [self._rows("<image>"), overview, self._rows("</image>")]
            for piece in slices:
                parts += [self._rows("<slice>"), piece, self._rows("</slice>")]
        parts.append(sound)
        if forced and self.turn_open:
            parts.append(self._rows("<|turn_eos|>"))
        self._window.begin_unit(sum(map(len, parts)) + self._unit_tokens)
        self._window.feed(np.concatenate(parts), logits=not forced)

    def _decode(self) -> Iterator[Decision | Words]:
        model, was_open = self._model, self.turn_open
        turn = self._turn if was_open else self._turn + 1
        tokens: list[int] = []
        hidden: list[Floats] = []
        spoken = b""
        closer = self._chunk_eos
        for index in range(self._settings.sampling.max_unit_tokens - 1):
            token = self._sample(model.logits())
            if token == self._listen and self.turn_open:
                token = self._ids["<|tts_bos|>"]
            if token in self._closers:
                closer = token
                break
            if len(tokens) >= self._settings.step_size and (was_open or spoken):
                yield Words(tuple(tokens), tuple(hidden), turn, ends_unit=False)
                tokens, hidden = [], []
            self.turn_open = token != self._turn_eos
            self._window.feed(model.embed([token]), hidden=True)
            if index:  # the first token is the decision to speak, whatever it spells
                tokens.append(token)
                hidden.append(finite(model.hidden(), "the LLM's hidden state"))
                spoken += self._ids.piece(token)
        self._close(closer)
        positions = self._window.positions
        if not (was_open or spoken):
            self.turn_open = False
            yield Decision(state="listen" if closer == self._listen else "idle", positions=positions)
            return
        self._turn = turn
        text = self._text.decode(spoken, final=not self.turn_open)
        yield Decision(state="speak", text=text, turn=turn, positions=positions)
        yield Words(tuple(tokens), tuple(hidden), turn, ends_unit=True, ends_turn=not self.turn_open)

    def _close(self, token: int) -> None:
        self._window.hold(self._model.embed([token, self._ids["</unit>"]]))

    def _rows(self, name: str) -> Floats:
        return self._model.embed([self._ids[name]])
