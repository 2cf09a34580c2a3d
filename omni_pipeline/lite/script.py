"""A reply's text on its way to the speech stages."""

from __future__ import annotations

from collections.abc import Iterator

from omni_pipeline.lite.phrases import Phrases
from omni_pipeline.lite.playback import Reply
from omni_pipeline.lite.speech_stages import Phrase
from omni_pipeline.runtime.stage import Drain
from omni_pipeline.settings import Settings


class Script:
    """Hands one reply's text on for speech, a phrase at a time.

    With `shared_cores` it then waits, since the listener needs that phrase before the next. `again` is said first.
    """

    def __init__(self, reply: Reply, settings: Settings, shared_cores: bool, again: str = "") -> None:
        self._reply = reply
        self._settings = settings
        self._shared_cores = shared_cores
        self._again = again
        self._phrases = Phrases()
        reply.begun = True

    @property
    def has_text(self) -> bool:
        return bool(self._phrases.count or self._phrases.rest.strip())

    def add(self, text: str) -> Iterator[Phrase | Drain]:
        if phrase := self._phrases.add(text):
            yield from self._say(phrase, self._phrases.count - 1, final=False)
            if self._shared_cores:
                yield Drain()

    def end(self) -> Iterator[Phrase]:
        return self._say(self._phrases.rest, self._phrases.count, final=True)

    def _say(self, text: str, index: int, final: bool) -> Iterator[Phrase]:
        if not self._settings.speech:
            self._reply.plan(text, 0)
            self._reply.made(0, final)
        elif not self._reply.cut_off:
            again = self._again if index == 0 and text.strip() else ""
            yield Phrase(self._reply, self._settings.seed, index, final, text, again)
