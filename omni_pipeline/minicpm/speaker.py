"""The TTS: the LLM's words and hidden states to speech codes, 25 for each second."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from omni_pipeline.events import Floats
from omni_pipeline.llm.sampling import DrawRules, draw_by_rules
from omni_pipeline.llm.seat import Seat
from omni_pipeline.llm.window import Window
from omni_pipeline.minicpm.bundle import AUDIO_BOS, END_CODE, Bundle
from omni_pipeline.minicpm.samplers import chat_code_rules, duplex_code_rules
from omni_pipeline.runtime.batch import Call, Computing
from omni_pipeline.settings import Sampling

CHUNK_CODES = 25
CHAT_WORDS = 10  # tokens in one condition of a chat: the model was trained on this number
MOST_PASSAGE_CODES = 2000  # for a passage that is read aloud

_MOST_CHAT_CODES = 500  # for one condition
_TEXT_EOS = 151692  # a row of emb_text, like AUDIO_BOS


class Conditioner:
    """The weights that turn words into the TTS's input rows."""

    def __init__(self, bundle: Bundle) -> None:
        self._file = bundle["tts"]
        self._layers = [bundle["projector"].floats(f"linear{n}.{part}") for n in (1, 2) for part in ("weight", "bias")]
        self.audio_bos = self.text_row(AUDIO_BOS)

    def text_row(self, token: int) -> Floats:
        row: Floats = self._file.rows("emb_text.weight", [token])[0]
        return row

    def __call__(self, tokens: Sequence[int], hidden: Sequence[Floats]) -> Floats:
        weight1, bias1, weight2, bias2 = self._layers
        states = np.array(hidden, np.float32).reshape(len(tokens), weight1.shape[1])
        projected = np.maximum(states @ weight1.T + bias1, 0) @ weight2.T + bias2
        projected /= np.maximum(np.linalg.norm(projected, axis=1, keepdims=True), 1e-12)
        return np.asarray(self._file.rows("emb_text.weight", tokens) + projected, np.float32)


class Speaker:
    """One turn, in an empty seat. A duplex chunk is any number of calls to `read`, then one to `speak`."""

    def __init__(self, seat: Seat, conditioner: Conditioner, rng: np.random.Generator) -> None:
        self.window = Window(seat)
        self._conditioner = conditioner
        self._rng = rng
        self._uniforms = np.empty(0)  # taken from the stream, and not used yet
        self._spare_rng = rng.spawn(1)[0]  # so that a spare draw leaves the other draws as they were
        self.codes_drawn = 0  # for the latest duplex chunk, a spare one included
        self._first_chunk = True
        self._in_chunk = False
        self._recited: list[int] = []

    def read(self, condition: Floats, sampling: Sampling) -> Computing[None]:
        """Take in a part of the chunk's condition while the LLM is still writing the rest."""
        self._enter_chunk(sampling)
        yield from self.window.feed(list(condition), logits=False)

    def speak(self, condition: Floats, last: bool, sampling: Sampling) -> Computing[list[int]]:
        """Take the rest of the condition and draw the chunk. Only a turn's first and last chunks may be short.

        The makers draw a 26th code and throw it away. Without `spare_code`, that pass of the TTS is saved.
        """
        self._enter_chunk(sampling)
        self.window.hold([*condition, self._conditioner.audio_bos])
        rules = duplex_code_rules(sampling, may_end=self._first_chunk or last)
        self._first_chunk = self._in_chunk = False
        codes: list[int] = []
        yield from self._draw(codes, CHUNK_CODES, rules)
        self.codes_drawn = len(codes)
        if sampling.spare_code and len(codes) == CHUNK_CODES:
            output = yield from self.window.feed([])  # the 25th code, which is held
            if draw_by_rules(output.logits, rules, codes, self._spare_rng.random()) != END_CODE:
                self.codes_drawn += 1
        return codes

    def recite(
        self, condition: Floats, last: bool, sampling: Sampling, most: int = _MOST_CHAT_CODES
    ) -> Iterator[Call | list[int]]:
        """A passage, or a condition of a chat. Yield the codes a second at a time, wherever the conditions end."""
        rows = list(condition)
        if last:
            rows.append(self._conditioner.text_row(_TEXT_EOS))
        rows.append(self._conditioner.audio_bos)
        self.window.begin_unit(len(rows) + most)
        self.window.hold(rows)
        codes = self._recited
        limit = len(codes) + most
        while len(codes) < limit:
            second_ends = (len(codes) // CHUNK_CODES + 1) * CHUNK_CODES
            yield from self._draw(codes, min(second_ends, limit), chat_code_rules(sampling))
            if len(codes) < second_ends:
                return
            yield codes[-CHUNK_CODES:]

    def rest_of_recital(self) -> list[int]:
        """The codes after the last whole second."""
        return self._recited[len(self._recited) // CHUNK_CODES * CHUNK_CODES :]

    def _enter_chunk(self, sampling: Sampling) -> None:
        if not self._in_chunk:
            self.window.begin_unit(sampling.max_unit_tokens + 1 + CHUNK_CODES)
            self._in_chunk = True

    def _draw(self, codes: list[int], length: int, rules: DrawRules) -> Computing[None]:
        """Add to `codes` until they have this length, or the model ends them."""
        while (wanted := length - len(codes)) > 0:
            if len(self._uniforms) < wanted:
                self._uniforms = np.concatenate([self._uniforms, self._rng.random(CHUNK_CODES)])
            drawn = yield from self.window.generate(rules, codes[-rules.window :], self._uniforms[:wanted])
            self._uniforms = self._uniforms[len(drawn) :]
            if drawn[-1] == END_CODE:
                codes += drawn[:-1]
                return
            codes += drawn
