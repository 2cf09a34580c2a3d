"""How much of the reply the listener has heard. Speech is made well ahead of that."""

from __future__ import annotations

import re
import threading
from collections import deque
from collections.abc import Callable

OUTPUT_RATE = 24_000


class Reply:
    """One spoken turn. The input is its clock: a frame of input plays as much speech, if that has been made.

    The stages that make the speech add to it, and the stage that listens plays it.
    """

    def __init__(self, turn: int, interrupted: Callable[[], bool] = lambda: False) -> None:
        self.turn = turn
        self.heard = ""
        self.played = 0  # samples
        self.begun = False  # the user's turn has turned out to call for speech
        self._interrupted = interrupted
        self._words: deque[tuple[int, str]] = deque()  # not heard yet, each with the sample at which it ends
        self._planned = self._made = 0
        self._whole = False
        self._lock = threading.Lock()

    @property
    def cut_off(self) -> bool:
        return self._interrupted()

    @property
    def over(self) -> bool:
        with self._lock:
            played_out = self._whole and self.played == self._made and not self._words
        return played_out or self.cut_off

    def plan(self, phrase: str, samples: int) -> None:
        """A phrase's words share its length by their letters, which is right to about a word."""
        with self._lock:
            for word in re.finditer(r"\s*\S+", phrase):
                self._words.append((self._planned + samples * word.end() // len(phrase), word[0]))
            self._planned += samples

    def made(self, samples: int, final: bool) -> None:
        with self._lock:
            self._made += samples
            self._whole = final

    def play(self, samples: int) -> str:
        """Return the words that end within the next `samples`."""
        with self._lock:
            self.played = min(self.played + samples, self._made)
            done = self._whole and self.played == self._made
            words = ""
            while self._words and (done or self._words[0][0] <= self.played):
                words += self._words.popleft()[1]
            self.heard += words
            return words
