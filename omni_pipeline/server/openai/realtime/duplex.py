"""Full duplex: the model hears all the sound as it comes, and each turn that it takes is a response."""

from __future__ import annotations

import asyncio
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from dataclasses import replace

import numpy as np

from omni_pipeline import Decision, Dropped, Frame, Heard, Interrupted, OmniError, Options, Speech
from omni_pipeline.engine.overload import overload_notice
from omni_pipeline.events import INPUT_RATE, Floats, Picture
from omni_pipeline.media.length import check_length
from omni_pipeline.server.lease import Lease
from omni_pipeline.server.live import Live
from omni_pipeline.server.media import LONGEST_MESSAGE_S
from omni_pipeline.server.openai.realtime.config import RealtimeConfig
from omni_pipeline.server.openai.realtime.items import Item, Items
from omni_pipeline.server.openai.realtime.output import ResponseOutput, cancelled
from omni_pipeline.server.openai.realtime.prompt import as_recap
from omni_pipeline.server.openai.realtime.socket import RealtimeSocket
from omni_pipeline.server.wire import Json, until_closed

# The model lives by its input's clock, so a client that is muted is taken to send silence.
_MUTED_AFTER_S = 0.5
_FILL_S = 0.1
_LONGEST_FILL_S = 10  # while the model says nothing


class FullDuplex:
    """It begins at the first sound, and again at the first after each `stop`."""

    def __init__(
        self,
        socket: RealtimeSocket,
        lease: Lease,
        items: Items,
        config: Callable[[], RealtimeConfig],
        heard: Callable[[str], Awaitable[None]],
        cut_in: Callable[[], Awaitable[None]],
    ) -> None:
        """`heard` is told the user's words by an engine that knows them, and `cut_in` when the model gives way."""
        self.output: ResponseOutput | None = None  # the open response
        self.hearing = False
        self.stale = False  # its prompt lacks something that the client has sent since
        self._socket = socket
        self._lease = lease
        self._items = items
        self._config = config
        self._heard = heard
        self._cut_in = cut_in
        self._live: Live | None = None
        self._stops = 0
        self._spoken = False  # the running conversation has speech
        self._sounds: deque[Floats] = deque()
        self._picture: Picture | None = None
        self._arrived = asyncio.Event()
        self._sending = asyncio.Lock()  # a response's events
        self._forget_turns()

    def _forget_turns(self) -> None:
        self._words: defaultdict[int, str] = defaultdict(str)  # by turn, not sent yet
        self._talking: int | None = None  # the turn that the LLM is in
        self._turn = -1  # of the open response
        self._written = -1  # the latest turn whose words have all come
        self._voiced = -1  # the latest turn whose speech is all out
        self._over = -1  # the latest turn that the client has seen the end of

    @property
    def holds_floor(self) -> bool:
        return self.output is not None or self._talking is not None

    def hear(self, sound: Floats) -> None:
        waiting = sum(map(len, self._sounds)) + len(sound)
        check_length(waiting / INPUT_RATE, LONGEST_MESSAGE_S, "the sound that waits for the model")
        self.hearing = True
        if len(sound):
            self._sounds.append(sound)
            self._arrived.set()

    def see(self, item: Item) -> None:
        """The newest picture goes with the next sound."""
        self._picture = np.asarray(item.content[-1].array, np.uint8)

    def stop(self) -> None:
        self.hearing = self.stale = False
        self._stops += 1
        self._sounds.clear()
        self._arrived.clear()
        if self._live:
            self._live.close()

    async def cancel(self) -> None:
        if self._live:
            self._live.interrupt()
        async with self._sending:
            await self._drop_turns("client_cancelled")

    async def run(self, seat: asyncio.Lock) -> None:
        while True:
            await self._arrived.wait()
            async with seat:
                if self._arrived.is_set():
                    await self._converse()

    async def _converse(self) -> None:
        self.stale = False
        self._spoken = self._config().spoken
        stops = self._stops
        with closing(await self._lease.begin(self._options())) as live:
            if self._stops != stops:
                return
            self._live = live
            try:
                await until_closed(self._lease.closed, self._feed(live), self._answer(live))
            finally:
                self._live = None
        async with self._sending:
            await self._drop_turns("client_cancelled")
        self._forget_turns()

    def _options(self) -> Options:
        config = self._config()
        settings: dict[str, object] = {"system_prompt": config.instructions} if config.instructions else {}
        if recap := as_recap(self._items):
            settings["assistant_prompt"] = f"{self._lease.engine.settings.assistant_prompt}\n{recap}".strip()
        return config.options(**settings)

    async def _feed(self, live: Live) -> None:
        patience_s = _MUTED_AFTER_S
        filled_s = 0.0
        while True:
            fills = self.holds_floor or filled_s < _LONGEST_FILL_S
            with suppress(TimeoutError):
                async with asyncio.timeout(patience_s if fills else None):
                    await self._arrived.wait()
            if live.closed:
                await asyncio.Future()  # `_answer` ends the conversation
            if self._sounds:
                sound = self._sounds.popleft()
                patience_s, filled_s = min(len(sound) / INPUT_RATE, 1) + _MUTED_AFTER_S, 0
            else:
                sound = np.zeros(round(_FILL_S * INPUT_RATE), np.float32)
                patience_s, filled_s = _FILL_S, filled_s + _FILL_S
            if not self._sounds:
                self._arrived.clear()
            pictures = () if self._picture is None else (self._picture,)
            self._picture = None
            try:
                await live.push(Frame(sound, pictures), live=True)
            except OmniError:
                if not live.closed:
                    raise

    async def _answer(self, live: Live) -> None:
        async for update in live.updates():
            event = update.event
            if isinstance(event, Dropped):
                self._lease.news([overload_notice(event)])
            elif isinstance(event, Heard):
                await self._heard(event.text)
            elif isinstance(event, Interrupted) and self.holds_floor and event.turn >= 0:
                await self._cut_in()
                async with self._sending:
                    await self._drop_turns("turn_detected")
            elif isinstance(event, Decision | Speech):
                async with self._sending:
                    await self._follow(event)

    async def _follow(self, event: Decision | Speech) -> None:
        """The LLM runs ahead of the speech, so a turn's words wait until the turn before it has been spoken."""
        if isinstance(event, Decision):
            if event.state == "speak" and event.turn > self._over:
                self._words[event.turn] += event.text
                self._written = event.turn - 1
                self._talking = event.turn
            if self._talking is not None and (event.ends_turn or event.state == "listen"):
                self._written = self._talking
                self._talking = None
        elif event.turn > self._over:
            if self._turn != event.turn:
                await self._close(None)
            if len(event.samples):
                await (await self._opened(event.turn)).speak(event.samples)
            if event.final:
                self._voiced = event.turn
        await self._release_words()

    async def _release_words(self) -> None:
        while True:
            waiting = [turn for turn, words in self._words.items() if words]
            turn = self._turn if self.output else min(waiting, default=None)
            if turn is None:
                return
            await (await self._opened(turn)).write(self._words.pop(turn, ""))
            if self._written < turn or (self._spoken and self._voiced < turn):
                return
            await self._close(None)

    async def _opened(self, turn: int) -> ResponseOutput:
        if self.output is None:
            self._turn = turn
            self.output = ResponseOutput(self._socket, self._items, replace(self._config(), spoken=self._spoken))
            await self.output.open()
            await self.output.begin_message()
        return self.output

    async def _drop_turns(self, reason: str) -> None:
        self._over = max([self._over, *self._words])
        self._words.clear()
        self._talking = None
        await self._close(cancelled(reason))

    async def _close(self, details: Json | None) -> None:
        if output := self.output:
            self._over = max(self._over, self._turn)
            result = await output.finish(details)
            self.output = None
            await self._socket.send("response.done", response=result)
