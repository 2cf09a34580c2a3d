"""Makes an error of torch_npu's warning that an operator runs on the CPU.

torch_npu writes it from C++ straight to standard error, once for each operator, where no filter of
Python's `warnings` sees it. So the descriptor itself is watched.
"""

from __future__ import annotations

import os
import re
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, suppress

from omni_pipeline.devices.ascend.process import torch_started
from omni_pipeline.errors import OmniError

_WARNING = "fall back to run on the CPU"
_END = b"\0omni_pipeline: end of watch\0\n"


@contextmanager
def refuse_cpu_fallback() -> Iterator[None]:
    """Raise if an operator falls to the CPU within the block, on any thread. Without torch_npu it does nothing."""
    if not torch_started() or os.environ.get("TORCH_NPU_FALLBACK_CPU_DISABLE") == "0":
        yield
        return
    warnings.filterwarnings("error", f"(?s).*{_WARNING}")
    with _watch_stderr(_WARNING.encode()) as lines:
        yield
    if lines:
        operators = ", ".join(re.findall(r"operator '([^']+)'", b"".join(lines).decode(errors="replace")))
        raise OmniError(
            f"torch_npu runs {operators or 'an operator'} on the CPU, not on the NPU: upgrade torch-npu, place that "
            "stage on the CPU (stages.NAME.device), or accept it with TORCH_NPU_FALLBACK_CPU_DISABLE=0"
        )


@contextmanager
def _watch_stderr(text: bytes) -> Iterator[list[bytes]]:
    """Collect the lines that hold `text`. The others pass at once, since an abort may follow them."""
    found: list[bytes] = []
    ended = threading.Event()
    source, sink = os.pipe()
    real = os.dup(2)

    def pump(target: int) -> None:
        # It outlives the watch if a child process has inherited the pipe.
        with os.fdopen(source, "rb") as lines, os.fdopen(target, "wb", buffering=0) as passed:
            for line in lines:
                if text in line and not ended.is_set():
                    found.append(line)
                else:
                    with suppress(OSError):
                        passed.write(line.removesuffix(_END))
                if line.endswith(_END):
                    ended.set()

    threading.Thread(target=pump, args=(os.dup(real),), name="stderr-watch", daemon=True).start()
    sys.stderr.flush()
    os.dup2(sink, 2)
    # Python's own output goes round the pipe, so that a terminal is still seen to be one.
    with os.fdopen(real, "w", 1) as direct, redirect_stderr(direct if sys.stderr is sys.__stderr__ else sys.stderr):
        try:
            yield found
        finally:
            os.dup2(real, 2)
            os.write(sink, _END)
            os.close(sink)
            ended.wait()
