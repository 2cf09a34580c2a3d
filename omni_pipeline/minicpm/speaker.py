"""The TTS: the LLM's words and hidden states to speech codes, 25 for each second."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from omni_pipeline.events import Floats
from omni_pipeline.llm.window import Window
from omni_pipeline.minicpm.bundle import AUDIO_BOS, END_CODE, Bundle
from omni_pipeline.minicpm.interfaces import Decoder

CHUNK_CODES = 25
CHAT_WORDS = 10  # tokens in one condition of a chat: the model was trained on this number

_MOST_CHAT_CODES = 500  # for one condition
_TEXT_EOS = 151692  # a row of emb_text, like AUDIO_BOS


class Speaker:
    """A duplex chunk is any number of calls to `read`, then one to `speak`. The cache lives until `reset`."""

    def __init__(self, bundle: Bundle, decoder: Decoder, most_words: int) -> None:
        self._file, self._decoder = bundle["tts"], decoder
        self._layers = [bundle["projector"].floats(f"linear{n}.{part}") for n in (1, 2) for part in ("weight", "bias")]
        self.most_words = most_words  # in a duplex chunk
        self.audio_bos = self._file.rows("emb_text.weight", [AUDIO_BOS])
        self.reset()

    def reset(self) -> None:
        self._decoder.reset()
        self.window = Window(self._decoder)
        self._in_chunk = False

    def condition(self, tokens: Sequence[int], hidden: Sequence[Floats]) -> Floats:
        weight1, bias1, weight2, bias2 = self._layers
        states = np.array(hidden, np.float32).reshape(len(tokens), weight1.shape[1])
        projected = np.maximum(states @ weight1.T + bias1, 0) @ weight2.T + bias2
        projected /= np.maximum(np.linalg.norm(projected, axis=1, keepdims=True), 1e-12)
        return np.asarray(self._file.rows("emb_text.weight", tokens) + projected, np.float32)

    def read(self, condition: Floats) -> None:
        """Take in a part of the chunk's condition while the LLM is still writing the rest."""
        self._feed(condition, logits=False)

    def speak(self, condition: Floats, choose: Callable[[Floats, list[int]], int]) -> list[int]:
        """Take the rest of the condition and draw the chunk. `choose` gets the logits and the codes so far."""
        self._feed(np.concatenate([condition, self.audio_bos]), logits=True)
        self._in_chunk = False
        codes: list[int] = []
        while (code := choose(self._decoder.logits(), codes)) != END_CODE:
            codes.append(code)
            if len(codes) == CHUNK_CODES:
                # The makers draw once more and throw that away, so this code's logits are never needed.
                self.window.hold(self._decoder.embed([code]))
                break
            self.window.feed(self._decoder.embed([code]))
        return codes

    def recite(self, condition: Floats, last: bool, choose: Callable[[Floats], int]) -> Iterator[int]:
        """One condition of a chat's reply: its codes, until the model ends them."""
        rows = np.concatenate([condition, self._file.rows("emb_text.weight", [_TEXT_EOS] * last), self.audio_bos])
        self.window.begin_unit(len(rows) + _MOST_CHAT_CODES)
        self.window.feed(rows)
        for _ in range(_MOST_CHAT_CODES):
            if (code := choose(self._decoder.logits())) == END_CODE:
                return
            yield code
            self.window.feed(self._decoder.embed([code]))

    def _feed(self, rows: Floats, logits: bool) -> None:
        if not self._in_chunk:
            self.window.begin_unit(self.most_words + 1 + CHUNK_CODES)
            self._in_chunk = True
        self.window.feed(rows, logits=logits)
