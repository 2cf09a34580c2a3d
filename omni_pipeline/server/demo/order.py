"""The order of a duplex session's deltas.

To the Demo's pages `listen` ends a turn, and the next audio stops whatever still plays. The LLM runs ahead of the
speech, so all that it says after a turn waits here until that turn's last audio is out.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from typing import Literal, NamedTuple

from omni_pipeline import Decision, Dropped, Interrupted, Speech
from omni_pipeline.server.live import Update


class Delta(NamedTuple):
    kind: Literal["text", "audio", "listen"]
    turn: int | None
    update: Update


class Order:
    def __init__(self, *, speech: bool) -> None:
        self._speech = speech
        self._held: deque[Update] = deque()
        self._open: int | None = None  # the turn that the client is in
        self._ending: Update | None = None  # the decision that ended it
        self._voiced = -1  # the latest turn whose audio is all out
        self._spoke = False  # during the input that is being answered

    def add(self, update: Update) -> Iterator[Delta]:
        event = update.event
        if isinstance(event, Decision):
            self._held.append(update)
        elif isinstance(event, Speech):
            self._open = event.turn
            if len(event.samples):
                yield Delta("audio", event.turn, update)
            if event.final:
                self._voiced = event.turn
        elif isinstance(event, Dropped) and update.answered_ms is not None:
            # A client may wait for each input's answer, and a listen would end the open turn.
            yield Delta("listen" if self._open is None else "text", self._open, update)
        elif isinstance(event, Interrupted):
            # Their words will never be heard, but each input still gets its answer.
            unsaid = [each for each in self._held if each.answered_ms is not None]
            self._held.clear()
            if self._open is not None:
                yield self._listen(update)
            yield from (Delta("listen", None, each) for each in unsaid)
        yield from self._release()

    def _release(self) -> Iterator[Delta]:
        while True:
            voicing = self._speech and self._open is not None and self._open > self._voiced
            if self._ending and not voicing:
                yield self._listen(self._ending)
            if not self._held:
                return
            event = self._held[0].event
            assert isinstance(event, Decision)
            same_turn = event.state == "speak" and event.turn == self._open
            if voicing and not same_turn:
                return
            yield from self._decided(self._held.popleft(), event)

    def _decided(self, update: Update, event: Decision) -> Iterator[Delta]:
        if event.state == "speak":
            if self._open not in (None, event.turn):
                yield self._listen(update)
            self._open = event.turn
            self._ending = update if event.ends_turn else None
            self._spoke = self._spoke or self._speech or event.ends_turn or bool(event.text)
            # With no audio to follow, a client that waits for each input's answer would wait for ever.
            if event.text or (update.answered_ms is not None and not self._spoke):
                yield Delta("text", event.turn, update)
        elif self._open is not None or (update.answered_ms is not None and not self._spoke):
            yield self._listen(update)
            self._spoke = True  # so that an input of several frames gets no second listen
        if update.answered_ms is not None:
            self._spoke = False

    def _listen(self, update: Update) -> Delta:
        turn = self._open
        self._open = self._ending = None
        return Delta("listen", turn, update)
