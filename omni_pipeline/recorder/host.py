"""What a report records of the machine and the software."""

from __future__ import annotations

import platform
import resource
import sys
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from omni_pipeline import __version__
from omni_pipeline.devices.choice import is_fitted
from omni_pipeline.runtime.placement import allowed_cpus, cpu_quota
from omni_pipeline.settings import Settings

_LIBRARIES = ("llama-cpp-python", "torch", "torch-npu", "onnxruntime", "numpy")


def describe_host() -> dict[str, object]:
    processor = platform.machine()
    with suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        processor = next(line for line in lines if line.startswith("model name")).partition(":")[2].strip()
    host: dict[str, object] = {"system": platform.system(), "processor": processor, "cpus": len(allowed_cpus())}
    if quota := cpu_quota():
        host["cpu_quota"] = quota
    return host


def unused_card(settings: Settings) -> str | None:
    """The kind of card that the driver lists, if the user chose the CPU. `auto` takes any card that works."""
    if settings.device != "cpu":
        return None
    return next(filter(is_fitted, ("npu", "cuda")), None)


def versions() -> dict[str, str]:
    found = {"omni_pipeline": __version__, "python": platform.python_version()}
    for name in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


def peak_memory_mb() -> int:
    """This process's largest resident set, mapped model files included."""
    # psutil gives no peak, and Linux's ru_maxrss starts from the parent's, so its own high-water mark is preferred.
    with suppress(OSError, IndexError):
        return round(int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6)
    return round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6)
