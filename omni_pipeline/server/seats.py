"""Who has the engine's seats, and who waits for one."""

from __future__ import annotations

import asyncio
import time
from collections import deque
from dataclasses import dataclass, field
from typing import Protocol

from omni_pipeline.errors import BusyError

HANDOVER_S = 0.2  # a client that hangs up and calls again may be quicker than its own goodbye
_LOOK_S = 0.2  # between looks for a holder that has become idle
_MOST_WAITING_BYTES = 512 * 2**20


@dataclass(frozen=True)
class QueueLimits:
    """Of the turn-based requests that wait for a seat."""

    size: int = 64
    timeout_s: float = 300


class Holder(Protocol):
    closed: asyncio.Event

    @property
    def expired(self) -> bool:
        """Whether it has been idle for so long that it gives way to another."""

    def close(self, reason: str) -> None:
        """End the session. Its seat is released now, or as soon as the engine has let go of it."""


@dataclass(eq=False)
class _Ticket:
    holder: Holder
    size: int | None  # of the request, in bytes. A live call has none
    called: asyncio.Future[None] = field(default_factory=asyncio.Future)


class Seats:
    def __init__(self, count: int, limits: QueueLimits) -> None:
        self.count = count
        self.holders: list[Holder] = []
        self.refused = 0
        self._limits = limits
        self._line: deque[_Ticket] = deque()

    @property
    def queued(self) -> list[Holder]:
        return [ticket.holder for ticket in self._line if ticket.size is not None]

    async def take(self, holder: Holder) -> None:
        """A seat for a live call, ahead of the queue, or a `BusyError` at once."""
        ticket = _Ticket(holder, None)
        self._line.appendleft(ticket)
        if not await self._wait(ticket, HANDOVER_S):
            raise BusyError(self._all_taken())

    async def queue(self, holder: Holder, size: int) -> None:
        """A seat for a turn-based request of `size` bytes, in the order of arrival."""
        ticket = _Ticket(holder, size)
        self._line.append(ticket)
        ahead = len(self.queued) - 1
        if ahead >= self._limits.size or sum(each.size or 0 for each in self._line) > _MOST_WAITING_BYTES:
            if not await self._wait(ticket, 0 if ahead else HANDOVER_S):
                raise BusyError(f"{self._all_taken()}, and the queue is full with {ahead} requests; try again later")
        elif not await self._wait(ticket, self._limits.timeout_s):
            raise BusyError(f"{self._all_taken()}, and no seat came free in {self._limits.timeout_s:g} s")

    def release(self, holder: Holder) -> None:
        if holder in self.holders:
            self.holders.remove(holder)
            self._call_next()

    def hand_over(self, holder: Holder, successor: Holder) -> None:
        self.holders[self.holders.index(holder)] = successor

    async def _wait(self, ticket: _Ticket, patience_s: float) -> bool:
        deadline = time.monotonic() + patience_s
        try:
            while not ticket.holder.closed.is_set():
                self._call_next()
                self._displace_idle()
                if ticket.called.done():
                    return True
                left_s = deadline - time.monotonic()
                if left_s <= 0 and self._line.index(ticket) >= self._leaving():
                    self.refused += 1
                    break
                await asyncio.wait([ticket.called], timeout=min(left_s, _LOOK_S) if left_s > 0 else _LOOK_S)
            return False
        finally:
            if ticket in self._line:
                self._line.remove(ticket)

    def _call_next(self) -> None:
        while self._line and len(self.holders) < self.count:
            ticket = self._line.popleft()
            if not ticket.holder.closed.is_set():
                self.holders.append(ticket.holder)
                ticket.called.set_result(None)

    def _displace_idle(self) -> None:
        for holder in list(self.holders):
            if len(self._line) > self._leaving() and holder.expired:
                holder.close("idle_timeout")

    def _leaving(self) -> int:
        """Seats whose clients have gone, and which the engine is about to give back."""
        return sum(holder.closed.is_set() for holder in self.holders)

    def _all_taken(self) -> str:
        if self.count == 1:
            return "the server holds one conversation at a time, and another client has it"
        return f"the server holds {self.count} conversations at a time, and all its seats are taken"
