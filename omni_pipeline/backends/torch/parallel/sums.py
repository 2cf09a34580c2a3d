"""The sum of every rank's tensor, twice in each layer: through shared memory, or through torch.distributed."""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
from datetime import timedelta
from pathlib import Path

import torch
from torch import Tensor, distributed

_LIBRARIES = {"cpu": "gloo", "cuda": "nccl", "npu": "hccl"}
# Each library would otherwise listen on the address of the host's name.
_LOOPBACK = {
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_RAS_ENABLE": "0",
    "HCCL_SOCKET_IFNAME": "lo",
    "HCCL_IF_IP": "127.0.0.1",
}
_PATIENCE = timedelta(hours=1)  # a rank may load slowly; one that dies is noticed by the process that started it
_SEMAPHORE_BYTES = 128  # a cache line on a Kunpeng, and more than any `sem_t`
_SPINS = 2000  # a few milliseconds, after which a rank sleeps. Waking would take longer than most waits


class SharedSum:
    """Each rank writes its part to memory that all have mapped, tells the others, and adds up all the parts.

    POSIX has a semaphore's post and wait synchronise memory, so this holds under ARM's weak order too. Parts go to
    two buffers in turn. A rank cannot come back to one before the others have posted their next part, which they do
    after reading that one.
    """

    def __init__(self, memory: int, rank: int, ranks: int, most_values: int) -> None:
        """`memory` is the descriptor of an empty file. Every rank must have got this far before any sums."""
        header = ranks * ranks * _SEMAPHORE_BYTES
        size = header + 2 * ranks * most_values * 4
        os.ftruncate(memory, size)
        self._memory = torch.frombuffer(mmap.mmap(memory, size), dtype=torch.uint8)
        self._buffers = list(self._memory[header:].view(torch.float32).view(2, ranks, most_values))
        self._rank = rank
        self._libc = ctypes.CDLL(None, use_errno=True)

        def semaphore(writer: int, reader: int) -> ctypes.c_void_p:
            return ctypes.c_void_p(self._memory.data_ptr() + (writer * ranks + reader) * _SEMAPHORE_BYTES)

        others = [other for other in range(ranks) if other != rank]
        self._to_others = [semaphore(rank, other) for other in others]
        self._from_others = [semaphore(other, rank) for other in others]
        for each in self._to_others:
            if self._libc.sem_init(each, 1, 0):
                raise OSError(ctypes.get_errno(), "no semaphore in shared memory")

    def __call__(self, part: Tensor) -> Tensor:
        """In float32, and the same to the bit on every rank."""
        self._buffers.reverse()
        parts: Tensor = self._buffers[0][:, : part.numel()].unflatten(1, part.shape)
        parts[self._rank].copy_(part)
        for each in self._to_others:
            self._libc.sem_post(each)
        for each in self._from_others:
            self._wait(each)
        return functools.reduce(torch.add, parts.unbind())

    def _wait(self, semaphore: ctypes.c_void_p) -> None:
        for _ in range(_SPINS):
            if not self._libc.sem_trywait(semaphore):
                return
            os.sched_yield()
        while self._libc.sem_wait(semaphore):
            pass  # a signal interrupted it


class DistributedSum:
    """The ranks meet through a file, so no store listens on a port."""

    def __init__(self, meeting: Path, rank: int, ranks: int, device_kind: str) -> None:
        os.environ.update(_LOOPBACK)
        distributed.init_process_group(_LIBRARIES[device_kind], f"file://{meeting}", _PATIENCE, ranks, rank)

    def __call__(self, part: Tensor) -> Tensor:
        total = part.float().contiguous()
        distributed.all_reduce(total)
        return total
