"""The user's side of the conversation: the sound that a client appends, and the items and responses that come of it."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from functools import partial

import numpy as np

from omni_pipeline.events import Floats
from omni_pipeline.server.lease import Lease
from omni_pipeline.server.openai.realtime.config import Detection, RealtimeConfig
from omni_pipeline.server.openai.realtime.duplex import FullDuplex
from omni_pipeline.server.openai.realtime.items import Content, Item, Items
from omni_pipeline.server.openai.realtime.listener import Listener, TurnEdge
from omni_pipeline.server.openai.realtime.response import Order
from omni_pipeline.server.openai.realtime.responses import Responses
from omni_pipeline.server.openai.realtime.socket import RealtimeSocket
from omni_pipeline.server.openai.realtime.transcripts import Transcripts, writes_down
from omni_pipeline.server.openai.sound import PCM_RATE, RATES
from omni_pipeline.server.wire import new_id

_SETTLED_MS = 3000  # after the user's last word, by when a duplex model has begun any answer to it


class UserTurns:
    def __init__(
        self,
        socket: RealtimeSocket,
        lease: Lease,
        listener: Listener,
        items: Items,
        transcripts: Transcripts,
        config: Callable[[], RealtimeConfig],
        announce: Callable[[Item], Awaitable[None]],
    ) -> None:
        self.duplex = FullDuplex(socket, lease, items, config, self._heard, self._cut_in)
        self.responses = Responses(socket, lease, items, self.duplex)
        self._socket = socket
        self._lease = lease
        self._listener = listener
        self._items = items
        self._transcripts = transcripts
        self._config = config
        self._announce = announce
        self._item_id = new_id("item")  # that the buffer will become
        self._untold_ms: int | None = None  # where speech began that the client has not been told of
        self._told = False  # speech_started has been sent, and speech_stopped has not
        self._turn_ms = (0, -_SETTLED_MS)  # where the latest turn began and ended
        self._busy_ms = 0  # when the user or a response was last at work
        self._reply: tuple[Item, int] | None = None  # the latest, and when it began
        self._unheard: Floats | None = None  # the latest turn, until a duplex engine has told its words
        self._has_words = False  # it has told some since that turn began

    async def append(self, samples: Floats) -> None:
        config, listener = self._config(), self._listener
        is_duplex = config.duplex and not self.responses.busy
        if is_duplex:
            self._prepare_duplex()
        rules = config.detection or (Detection() if config.duplex else None)
        add = partial(listener.add, samples, RATES[config.input_format.kind], rules)
        sound, edges = await self._lease.in_thread(add)
        if is_duplex:
            self.duplex.hear(sound)
            await self._follow_duplex(edges)
        elif rules:
            for edge in edges:
                await self._take_turn(edge, rules)
            await self._watch_idleness(rules)

    async def commit(self) -> None:
        if self._unheard is None:
            sound = self._listener.take()
        else:  # the detector has taken the turn out of the buffer, and a response would stop the engine that has it
            sound = np.concatenate([self._unheard, self._listener.held()])
            self._unheard = None
            self._listener.clear()
        await self._tell_stop(self._listener.now_ms)
        await self._commit(Content("input_audio", array=sound))

    async def clear(self) -> None:
        self._unheard = None
        self._listener.clear()
        await self._tell_stop(self._listener.now_ms)
        await self._socket.send("input_audio_buffer.cleared")

    async def _take_turn(self, edge: TurnEdge, rules: Detection) -> None:
        if edge.sound is None:
            self._untold_ms = edge.ms
            await self._tell_start()
            if rules.interrupt_response:
                await self.responses.interrupt()
        else:
            await self._tell_stop(edge.ms)
            await self._commit(Content("input_audio", array=edge.sound))
            if rules.create_response:
                await self.responses.answer_turn(Order(self._config()))

    async def _watch_idleness(self, rules: Detection) -> None:
        """Once a reply has been played and nobody has spoken for `idle_timeout_ms`, the model speaks again."""
        now = self._listener.now_ms
        if not rules.idle_timeout_ms or not self._items:
            return
        last = self._items[-1]
        if last.role == "assistant" and (self._reply is None or self._reply[0] is not last):
            self._reply = last, now
        if self._listener.talking or self.responses.busy or self._reply is None or self._reply[0] is not last:
            self._busy_ms = now
            return
        since = max(self._busy_ms, self._reply[1] + last.samples * 1000 // PCM_RATE)
        if now - since >= rules.idle_timeout_ms:
            times = {"audio_start_ms": since, "audio_end_ms": now}
            await self._socket.send("input_audio_buffer.timeout_triggered", item_id=self._item_id, **times)
            await self._commit(Content("input_audio", ""))
            await self.responses.answer_turn(Order(self._config()))

    def _prepare_duplex(self) -> None:
        """A conversation that begins now gets the start of what is being said. A new prompt waits for a lull."""
        duplex, listener = self.duplex, self._listener
        lull = not (duplex.holds_floor or listener.talking) and listener.now_ms - self._turn_ms[1] >= _SETTLED_MS
        if duplex.stale and lull:
            duplex.stop()
        if not duplex.hearing:
            duplex.hear(listener.held())

    async def _follow_duplex(self, edges: list[TurnEdge]) -> None:
        """Clients stop playing at speech_started, so it waits for as long as the model chooses to speak."""
        for edge in edges:
            if edge.sound is None:
                self._untold_ms = edge.ms
                self._turn_ms = edge.ms, edge.ms
                self._has_words = False
                if not self.duplex.holds_floor:
                    await self._tell_start()
                continue
            self._turn_ms = self._turn_ms[0], edge.ms
            await self._tell_stop(edge.ms)
            if not writes_down(self._lease.engine):
                await self._commit(Content("input_audio", array=edge.sound))
            elif not self._has_words:
                self._unheard = edge.sound
        if not self.duplex.holds_floor:
            await self._tell_start()

    async def _cut_in(self) -> None:
        """The model has given way, perhaps to words that are over by now."""
        if not self._told:
            self._untold_ms = self._turn_ms[0]
            await self._tell_start()
        if not self._listener.talking:
            await self._tell_stop(self._turn_ms[1])

    async def _heard(self, text: str) -> None:
        self._unheard = None
        self._has_words = True
        await self._tell_stop(self._listener.now_ms)
        item = await self._commit(Content("input_audio", text))
        if self._config().transcription:
            start, end = self._turn_ms
            await self._transcripts.tell(item, 0, ((end if end > start else self._listener.now_ms) - start) / 1000)

    async def _tell_start(self) -> None:
        ms, self._untold_ms = self._untold_ms, None
        if ms is not None and self._config().detection:
            self._told = True
            await self._socket.send("input_audio_buffer.speech_started", audio_start_ms=ms, item_id=self._item_id)

    async def _tell_stop(self, ms: int) -> None:
        self._untold_ms = None
        if self._told:
            self._told = False
            await self._socket.send("input_audio_buffer.speech_stopped", audio_end_ms=ms, item_id=self._item_id)

    async def _commit(self, content: Content) -> Item:
        item = Item("user", [content], self._item_id)
        self._item_id = new_id("item")
        self._items.add(item)
        previous = self._items.before(item)
        await self._socket.send("input_audio_buffer.committed", item_id=item.id, previous_item_id=previous)
        await self._announce(item)
        return item
