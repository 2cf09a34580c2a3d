"""The program of one rank: it loads its share of the LLM, and then answers the calls that the stage sends."""

from __future__ import annotations

import os
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING

from omni_pipeline.backends.torch import TorchBackend
from omni_pipeline.backends.torch.dimensions import read_dimensions
from omni_pipeline.backends.torch.parallel.decoder import Job, Reply
from omni_pipeline.backends.torch.shapes import MOST_POSITIONS
from omni_pipeline.devices.ascend.fallback import refuse_cpu_fallback
from omni_pipeline.devices.choice import bind_thread, resolve_device
from omni_pipeline.errors import ContextError, OmniError
from omni_pipeline.runtime.pipeline import return_freed_memory
from omni_pipeline.weights.gguf_file import GgufFile
from omni_pipeline.weights.hf_folder import HfFolder

if TYPE_CHECKING:
    from omni_pipeline.backends.torch.decoder import TorchDecoder


def main() -> None:
    connection = Connection(int(sys.argv[1]))
    threading.Thread(target=_end_with_the_stage, daemon=True).start()
    with suppress(EOFError, ConnectionError):
        job: Job = connection.recv()
        try:
            _serve(connection, _load(job))
        except Exception as error:
            cause = str(error) if isinstance(error, OmniError) else f"{type(error).__name__}: {error}"
            connection.send(Reply(failure=cause))
    threading.Event().wait()  # to end now would look like a death, and the libraries' exits can wait for other ranks


def _load(job: Job) -> TorchDecoder:
    job.placement.pin()  # before torch starts a thread or touches a weight
    device = resolve_device(job.local_device)
    bind_thread(device)
    from omni_pipeline.backends.torch.parallel.sums import DistributedSum, SharedSum
    from omni_pipeline.backends.torch.share import Share

    file = HfFolder(job.path) if job.path.is_dir() else GgufFile(job.path)
    ranks = job.settings.tensor_parallel
    if device == "cpu" and not job.settings.fixed_shapes:
        most_values = MOST_POSITIONS * read_dimensions(file).width
        share = Share(job.rank, ranks, SharedSum(job.memory, job.rank, ranks, most_values))
    else:
        share = Share(job.rank, ranks, DistributedSum(job.meeting, job.rank, ranks, device.partition(":")[0]))
    with refuse_cpu_fallback():
        decoder = TorchBackend(job.settings).decoder(file, job.placement, share)
    return_freed_memory()
    return decoder


def _serve(connection: Connection, decoder: TorchDecoder) -> None:
    connection.send(Reply((decoder.capacity, decoder.nan_cause, decoder.longest), [0] * decoder.seats))
    while True:
        method, arguments = connection.recv()
        try:
            value = getattr(decoder, method)(*arguments)
        except ContextError as error:  # every rank raises it at the same point, so they are still in step
            value = error
        connection.send(Reply(value, [decoder.length(seat) for seat in range(decoder.seats)]))


def _end_with_the_stage() -> None:
    """The stage's process holds the other end of the standard input, and writes nothing."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


if __name__ == "__main__":
    main()
