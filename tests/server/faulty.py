"""`omni-pipeline`, with faults that files in the working directory switch on: STAGE.raise, .once and .hold."""

import os
import sys
import time
from copy import copy
from functools import partial
from pathlib import Path

from omni_pipeline.commands import main
from omni_pipeline.runtime.pipeline import Pipeline
from omni_pipeline.server import wire
from omni_pipeline.server.demo import socket


def with_faults(name, process):
    def faulty(*inputs):
        for result in process(*inputs):
            while Path(f"{name}.hold").exists():
                Path(f"{name}.held").touch()
                time.sleep(0.02)
            if Path(f"{name}.once").exists() or Path(f"{name}.raise").exists():
                Path(f"{name}.once").unlink(missing_ok=True)
                raise RuntimeError("broken on purpose")
            yield result

    return faulty


def open_with_faults(pipeline, progress, open_=Pipeline.open):
    while Path("load.hold").exists():
        time.sleep(0.02)
    open_(pipeline, progress)
    for name, module in pipeline.modules.items():
        module.new_stage = partial(faulty_stage, name, module.new_stage)


def faulty_stage(name, new_stage, *arguments):
    stage = copy(new_stage(*arguments))  # a module without state is its own stage
    stage.process = with_faults(name, stage.process)
    return stage


if __name__ == "__main__":
    Pipeline.open = open_with_faults
    socket.MAX_BACKLOG_BYTES = 4 * 2**20
    wire.SEND_S = int(os.environ.get("PATIENCE_S", wire.SEND_S))
    sys.exit(main())
