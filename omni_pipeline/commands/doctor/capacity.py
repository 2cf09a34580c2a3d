"""The model files, and whether they fit in memory."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from omni_pipeline.commands.doctor.finding import Finding, error, ok, warning
from omni_pipeline.devices.ascend.smi import Usage
from omni_pipeline.devices.ggml import check_loadable, offloaded
from omni_pipeline.errors import OmniError
from omni_pipeline.minicpm.bundle import Bundle
from omni_pipeline.settings import Settings
from omni_pipeline.weights.gguf_file import GgufFile

_GB = 1e9
_TORCH_FILES = {
    "vpm": ("vision",),
    "apm": ("audio",),
    "flow": ("encoder", "flow_matching", "flow_extra", "prompt_cache"),
    "vocoder": ("hifigan2",),
}
_LESS = "stop other work, or lower -c, or pass --no-vision"


def check_model(settings: Settings, devices: Mapping[str, str], needs: dict[str, float]) -> Iterator[Finding]:
    """Adds to `needs` the bytes of weights and caches on each device."""
    if settings.model is None:
        yield ok("model", "none named, so `lite` would run; -m checks MiniCPM-o's files")
        return
    try:
        bundle = Bundle(settings.model)
        bundle.check(vision=settings.vision, speech=settings.speech, ode_steps=settings.ode_steps)
        check_loadable(bundle.llm, devices["llm"], settings.gpu_layers, settings.flash_attention, settings.kv_cache)
        for device, size in _sizes(bundle, settings, devices):
            needs[device] = needs.get(device, 0) + size
    except OmniError as fault:
        yield error("model", str(fault), "`omni-pipeline download` fetches the F16 release, and resumes")
    else:
        kinds = sorted({bundle.llm.tensors[name].kind.name for name in offloaded(bundle.llm, -1)})
        yield ok("model", f"{bundle.llm_path} ({', '.join(kinds)}) and the files beside it are whole, and match")


def check_host_memory(needed: float, sysfs: Path) -> Iterator[Finding]:
    free = []
    with suppress(OSError, IndexError):
        free.append(1024 * int(re.findall(r"MemAvailable:\s*([0-9]+)", Path("/proc/meminfo").read_text())[0]))
    for limit in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            free.append(int((sysfs / "fs/cgroup" / limit).read_text()))
    if free:
        yield _fit("the host", needed, min(free), _LESS)


def check_device_memory(device: str, needed: float, usage: Usage) -> Iterator[Finding]:
    used, total = (usage.get(f"hbm_{name}_mb", usage.get(f"memory_{name}_mb")) for name in ("used", "total"))
    if used is not None and total:
        yield _fit(device, needed, (total - used) << 20, f"{_LESS}, or choose another card")


def _fit(place: str, needed: float, free: float, mend: str) -> Finding:
    detail = f"{place} has {free / _GB:.1f} GB free" + f"; weights and caches take {needed / _GB:.1f} GB" * (needed > 0)
    if needed > free:
        return error("memory", detail, mend)
    # The libraries and their working buffers come on top.
    return warning("memory", detail, mend) if needed and needed + 2 * _GB > free else ok("memory", detail)


def _sizes(bundle: Bundle, settings: Settings, devices: Mapping[str, str]) -> Iterator[tuple[str, float]]:
    for stage, device in devices.items():
        if stage in _TORCH_FILES:
            tensors = [info for part in _TORCH_FILES[stage] for info in bundle[part].tensors.values()]
            wide = settings.precision == "float32" or (settings.precision is None and device == "cpu")
            yield device, (4 if wide else 2) * sum(math.prod(info.shape) for info in tensors)
            continue
        file, layers, context = bundle.llm, settings.gpu_layers, settings.context
        if stage == "tts":
            file, layers, context = bundle["tts"], settings.tts_gpu_layers, 0
        there = offloaded(file, layers)
        for name in offloaded(file, -1):
            yield device if name in there else "cpu", file.tensors[name].nbytes
        yield device, _cache_bytes(file, context)


def _cache_bytes(file: GgufFile, context: int) -> int:
    context = context or next((value for key, value in file.meta.items() if key.endswith(".context_length")), 0)
    return 2 * 2 * context * file.count("blk.") * file.shape("blk.0.attn_k.weight")[0]  # K and V in F16
