"""The model files, and whether they fit in memory."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import psutil

from omni_pipeline.commands.doctor.finding import Finding, error, ok, warning
from omni_pipeline.devices.ascend.smi import Usage
from omni_pipeline.devices.ggml import check_loadable, offloaded
from omni_pipeline.errors import OmniError
from omni_pipeline.minicpm.bundle import Bundle
from omni_pipeline.recipes.minicpm import Minicpm
from omni_pipeline.recipes.model import Model
from omni_pipeline.recipes.text import TextModel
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


def check_model(model: Model, devices: Mapping[str, str], needs: dict[str, float]) -> Finding:
    """Adds to `needs` the bytes of weights and caches on each device."""
    if not isinstance(model, Minicpm | TextModel):
        return ok("model", "none named, so `lite` would run; -m checks MiniCPM-o's files")
    settings, bundle = model.settings, model.bundle
    try:
        model.check()
        check_loadable(bundle.llm, devices["llm"], settings.gpu_layers, settings.flash_attention, settings.kv_cache)
        for device, size in _sizes(bundle, settings, devices):
            needs[device] = needs.get(device, 0) + size
    except OmniError as fault:
        return model_fault(fault)
    kinds = ", ".join(sorted({bundle.llm.tensors[name].kind.name for name in offloaded(bundle.llm, -1)}))
    if isinstance(model, TextModel):
        return ok("model", f"{bundle.llm_path} ({kinds}) is whole, and is a text-only model")
    return ok("model", f"{bundle.llm_path} ({kinds}) and the files beside it are whole, and match")


def model_fault(fault: OmniError) -> Finding:
    return error("model", str(fault), "`omni-pipeline download` fetches the F16 release, and resumes")


def check_host_memory(needed: float, sysfs: Path) -> Iterator[Finding]:
    free = psutil.virtual_memory().available
    for limit in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            free = min(free, int((sysfs / "fs/cgroup" / limit).read_text()))
    yield _fit("the host", needed, free, _LESS)


def check_device_memory(device: str, needed: float, usage: Usage) -> Iterator[Finding]:
    used = usage.get("hbm_used_mb", usage.get("memory_used_mb"))
    total = usage.get("hbm_total_mb", usage.get("memory_total_mb"))
    if used is not None and total:
        yield _fit(device, needed, (total - used) << 20, f"{_LESS}, or choose another card")


def _fit(place: str, needed: float, free: float, mend: str) -> Finding:
    detail = f"{place} has {free / _GB:.1f} GB free"
    if not needed:
        return ok("memory", detail)
    detail += f"; weights and caches take {needed / _GB:.1f} GB"
    if needed > free:
        return error("memory", detail, mend)
    # The libraries and their working buffers come on top.
    return warning("memory", detail, mend) if needed + 2 * _GB > free else ok("memory", detail)


def _sizes(bundle: Bundle, settings: Settings, devices: Mapping[str, str]) -> Iterator[tuple[str, float]]:
    for stage, device in devices.items():
        if stage in _TORCH_FILES:
            tensors = [info for part in _TORCH_FILES[stage] for info in bundle[part].tensors.values()]
            wide = settings.precision == "float32" or (settings.precision is None and device == "cpu")
            yield device, (4 if wide else 2) * sum(math.prod(info.shape) for info in tensors)
            continue
        file = bundle["tts"] if stage == "tts" else bundle.llm
        context = 0 if stage == "tts" else settings.context
        there = offloaded(file, settings.tts_gpu_layers if stage == "tts" else settings.gpu_layers)
        for name in offloaded(file, -1):
            yield device if name in there else "cpu", file.tensors[name].nbytes
        yield device, _cache_bytes(file, context)


def _cache_bytes(file: GgufFile, context: int) -> int:
    context = context or next((value for key, value in file.meta.items() if key.endswith(".context_length")), 0)
    return 2 * 2 * context * file.count("blk.") * file.shape("blk.0.attn_k.weight")[0]  # K and V in F16
