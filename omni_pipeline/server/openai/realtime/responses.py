"""The responses of one connection. They share its seat, so each waits for the one before."""

from __future__ import annotations

import asyncio
from collections import deque

from omni_pipeline.server.lease import Lease
from omni_pipeline.server.openai.errors import ApiError
from omni_pipeline.server.openai.realtime.duplex import FullDuplex
from omni_pipeline.server.openai.realtime.items import Item, Items
from omni_pipeline.server.openai.realtime.response import Order, RealtimeResponse
from omni_pipeline.server.openai.realtime.socket import RealtimeSocket
from omni_pipeline.server.wire import until_closed

_MOST_WAITING = 16


class Responses:
    def __init__(self, socket: RealtimeSocket, lease: Lease, items: Items, duplex: FullDuplex) -> None:
        self._socket = socket
        self._lease = lease
        self._items = items
        self._duplex = duplex
        self._line: deque[RealtimeResponse] = deque()  # the first is running
        self._added = asyncio.Event()
        self._seat = asyncio.Lock()

    @property
    def busy(self) -> bool:
        """Whether a response that takes its turn is running, or waits."""
        return bool(self._line)

    async def run(self) -> None:
        await until_closed(self._lease.closed, self._take_turns(), self._duplex.run(self._seat))

    async def create(self, order: Order) -> None:
        """As the client asks. Only responses outside the conversation may wait."""
        active = next((each.output for each in self._active()), self._duplex.output)
        if self._duplex.output or (active and order.joins) or len(self._line) >= _MOST_WAITING:
            name = (active or self._line[0].output).id
            message = f"Conversation already has an active response in progress: {name}; wait for its response.done"
            raise ApiError(message, "conversation_already_has_active_response")
        await self._add(order)

    async def answer_turn(self, order: Order) -> None:
        """One response answers all the turns that end while another runs."""
        if not any(each is not self._line[0] for each in self._active()):
            await self._add(order)

    async def cancel(self, response_id: str | None) -> None:
        output = self._duplex.output
        if output and response_id in (None, output.id):
            return await self._duplex.cancel()
        named = [each for each in self._line if each.output.id == response_id and not each.cancelled]
        chosen = self._active()[:1] if response_id is None else named
        if not chosen:
            raise ApiError("Cancellation failed: no active response found", "response_cancel_not_active")
        await self._stop(chosen[0], "client_cancelled")

    async def interrupt(self) -> None:
        """The user has begun to speak."""
        for response in reversed(self._active()):
            await self._stop(response, "turn_detected")

    async def stop_making(self, item: Item) -> None:
        if self._duplex.output and self._duplex.output.message is item:
            await self._duplex.cancel()
        elif self._line and self._line[0].output.message is item:
            await self._stop(self._line[0], "client_cancelled")

    def _active(self) -> list[RealtimeResponse]:
        return [each for each in self._line if each.joins and not each.cancelled]

    async def _add(self, order: Order) -> None:
        response = RealtimeResponse(self._socket, self._lease, self._items, order)
        self._duplex.stop()
        self._line.append(response)
        if len(self._line) == 1:
            await response.open()
        self._added.set()

    async def _stop(self, response: RealtimeResponse, reason: str) -> None:
        """Its response.done goes out before the client's next event is answered."""
        response.cancel(reason)
        if response is self._line[0]:
            await response.done.wait()

    async def _take_turns(self) -> None:
        while True:
            await self._added.wait()
            response = self._line[0]
            async with self._seat:
                result = await response.run()
            self._line.popleft()
            if not self._line:
                self._added.clear()
            await self._socket.send("response.done", response=result)
            response.done.set()
