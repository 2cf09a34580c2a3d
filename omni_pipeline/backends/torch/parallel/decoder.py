"""The stage's side: it starts the ranks, sends each call to all of them, and joins their answers.

The stage is no rank itself. It never waits inside a sum, so it always notices when one of them dies.
"""

from __future__ import annotations

import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from omni_pipeline.devices.ascend.process import VISIBLE, logical_number
from omni_pipeline.devices.choice import local_name
from omni_pipeline.errors import ContextError, OmniError
from omni_pipeline.llm.decoder import Feed, Generation, Output, generate_on_host
from omni_pipeline.runtime.placement import Placement
from omni_pipeline.runtime.watchdog import TICK_S
from omni_pipeline.settings import Settings
from omni_pipeline.text import one_line

_PROGRAM = f"{__package__}.rank"
_DYING_S = 0.5  # a rank may report a broken sum just before the death that broke it shows


class Job(NamedTuple):
    path: Path
    settings: Settings
    rank: int
    placement: Placement
    local_device: str  # as the rank's own process numbers it
    memory: int  # a descriptor, for sums through shared memory
    meeting: Path  # a file, for sums through torch.distributed


class Reply(NamedTuple):
    value: Any = None
    lengths: Sequence[int] = ()  # of the seats
    failure: str | None = None


class _Rank(NamedTuple):
    name: str
    process: subprocess.Popen[bytes]


def _joined(parts: Sequence[Output]) -> Output:
    """Each rank has the logits of its own run of tokens, and all have the hidden state."""
    return Output(
        logits=np.concatenate([part.logits for part in parts]),
        hidden=parts[0].hidden,
        logits_before_guess=np.concatenate([part.logits_before_guess for part in parts]),
    )


class ParallelDecoder:
    """A `Decoder`. Once a rank has failed, the others are ended, and every step raises the same error."""

    def __init__(self, path: Path, settings: Settings, placements: Sequence[Placement]) -> None:
        self.seats = settings.conversations
        self._lengths: Sequence[int] = ()
        self._ranks: dict[Connection, _Rank] = {}
        self._failure: str | None = None
        self._resources = ExitStack()
        try:
            meeting = Path(self._resources.enter_context(tempfile.TemporaryDirectory(prefix="omni-ranks-"))) / "store"
            memory = os.memfd_create("omni-sums")  # it has no name to leave behind, and no limit from /dev/shm
            self._resources.callback(os.close, memory)
            for rank, placement in enumerate(placements):
                self._start(Job(path, settings, rank, placement, local_name(placement.device), memory, meeting))
            self.capacity, self.nan_cause, self._longest = self._collect()[0]
        except BaseException:
            self.close()
            raise

    def step(self, feeds: Sequence[Feed]) -> list[Output]:
        return [_joined(parts) for parts in zip(*self._call("step", feeds), strict=True)]

    def takes_guess(self, after: int) -> bool:
        return bool(after % self._longest)

    def generate(self, generations: Sequence[Generation]) -> list[list[int]]:
        return generate_on_host(self, generations)

    def length(self, seat: int) -> int:
        return self._lengths[seat]

    def forget(self, seat: int, first: int, count: int) -> None:
        self._call("forget", seat, first, count)

    def clear(self, seat: int) -> None:
        self._call("clear", seat)

    def close(self) -> None:
        self._resources.close()

    def _start(self, job: Job) -> None:
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        kind, _, index = job.placement.device.partition(":")
        if kind == "npu":
            environment[VISIBLE] = str(logical_number(int(index)))
        ours, theirs = multiprocessing.Pipe()
        self._resources.enter_context(ours)
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", _PROGRAM, str(theirs.fileno())],
                stdin=subprocess.PIPE,
                env=environment,
                pass_fds=(theirs.fileno(), job.memory),
                process_group=0,  # Ctrl-C is for the stage's process to handle
            )
        self._resources.enter_context(process)
        self._resources.callback(process.kill)
        self._ranks[ours] = _Rank(f"rank {job.rank} of the LLM ({job.placement}, process {process.pid})", process)
        ours.send(job)

    def _call(self, method: str, *arguments: object) -> list[Any]:
        if self._failure:
            raise OmniError(self._failure)
        for connection in self._ranks:
            with suppress(OSError):  # it has died, which collecting will show
                connection.send((method, arguments))
        values = self._collect()
        if isinstance(values[0], ContextError):
            raise values[0]
        return values

    def _collect(self) -> list[Any]:
        replies: dict[Connection, Reply] = {}
        while len(replies) < len(self._ranks):
            # It wakes often, so that the watchdog takes a long step for computing and not for sleep.
            for connection in self._ready(TICK_S / 2):
                reply = replies[connection] = self._receive(connection)
                if reply.failure:
                    for other in self._ready(_DYING_S):
                        self._receive(other)
                    raise self._fail(f"{self._ranks[connection].name} failed: {one_line(reply.failure)}")
                self._lengths = reply.lengths
        return [replies[connection].value for connection in self._ranks]

    def _ready(self, timeout_s: float) -> list[Connection]:
        ready = wait(list(self._ranks), timeout_s)
        return [connection for connection in self._ranks if connection in ready]

    def _receive(self, connection: Connection) -> Reply:
        try:
            reply: Reply = connection.recv()
        except (EOFError, OSError):
            rank = self._ranks[connection]
            rank.process.kill()  # it has no effect on one that is already ending
            status = rank.process.wait()
            end = f"was killed ({signal.strsignal(-status)})" if status < 0 else f"ended with status {status}"
            raise self._fail(f"{rank.name} {end}; start the engine again") from None
        return reply

    def _fail(self, failure: str) -> OmniError:
        self._failure = failure
        self.close()
        return OmniError(failure)
