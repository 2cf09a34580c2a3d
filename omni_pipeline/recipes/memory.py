"""The memory that a model needs on each device: its weights once, and its caches for every seat."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import psutil

from omni_pipeline.backends import backend_of
from omni_pipeline.devices.cards import find_card
from omni_pipeline.devices.ggml import offloaded
from omni_pipeline.lite.models import CACHE_BYTES_PER_POSITION, LLM_VALUES, LONGEST_CONTEXT, VISION_BYTES, WEIGHT_BYTES
from omni_pipeline.minicpm.bundle import Bundle
from omni_pipeline.minicpm.token2wav import WINDOW_CODES
from omni_pipeline.recipes.minicpm import Minicpm
from omni_pipeline.recipes.model import Model
from omni_pipeline.recipes.text import TextModel
from omni_pipeline.runtime.placement import SYSFS
from omni_pipeline.settings import Settings
from omni_pipeline.weights.gguf_file import GgufFile
from omni_pipeline.weights.model_file import ModelFile

Devices = Mapping[str, str]  # each stage's; by default where the model is placed

WORKING_BYTES = 2_000_000_000  # an allowance for the libraries and their buffers
CPU_INFO = Path("/proc/cpuinfo")
_CGROUP_FILES = {"memory.max": "anon", "memory/memory.limit_in_bytes": "total_rss"}  # the limit, and its statistic
_FILES = {
    "vpm": ("vision",),
    "apm": ("audio",),
    "flow": ("encoder", "flow_matching", "flow_extra", "prompt_cache"),
    "vocoder": ("hifigan2",),
}
_BYTES_PER_VALUE = {"f32": 4, "f16": 2, "q8_0": 34 / 32, "q4_0": 18 / 32}
_QUANT_TYPES = {"int8": "q8_0", "int4": "q4_0"}
_TORCH_QUANT_BYTES = {"int8": 1, "int4": 20 / 32}
_FLOW_FRAMES = 100 + 2 * WINDOW_CODES  # what the flow's caches hold beside the voice: recent frames, and one window


def llm_of(model: Minicpm | TextModel) -> ModelFile:
    return model.file if isinstance(model, TextModel) else model.bundle.llm


def weight_bytes(model: Model, devices: Devices | None = None) -> Counter[str]:
    settings = model.settings
    devices = devices or _devices(model)
    if not isinstance(model, Minicpm | TextModel):
        size = WEIGHT_BYTES + VISION_BYTES if settings.vision else WEIGHT_BYTES
        if backend_of(settings, "llm") == "torch":
            values = _lite_llms(settings) * LLM_VALUES
            size += round(values * (_value_bytes(settings, devices["llm"]) - _BYTES_PER_VALUE["q8_0"]))
        return Counter({devices["llm"]: size})
    sizes: Counter[str] = Counter()
    for stage, device in devices.items():
        if stage in ("llm", "tts") and backend_of(settings, stage) == "torch":
            sizes[device] += _torch_decoder_bytes(model, stage, device) // _cards(settings, stage, device)
        elif stage == "llm":
            sizes += _decoder_bytes(llm_of(model), device, settings.gpu_layers, settings.llm_quant)
        elif isinstance(model, TextModel):
            continue
        elif stage == "tts":
            sizes += _decoder_bytes(model.bundle["tts"], device, settings.tts_gpu_layers, None)
        else:
            tensors = [info for part in _FILES[stage] for info in model.bundle[part].tensors.values()]
            sizes[device] += _value_bytes(settings, device) * sum(math.prod(info.shape) for info in tensors)
    return sizes


def seat_bytes(model: Model, devices: Devices | None = None) -> Counter[str]:
    """What each conversation's caches take when they are full."""
    settings = model.settings
    devices = devices or _devices(model)
    if not isinstance(model, Minicpm | TextModel):
        values = CACHE_BYTES_PER_POSITION // _BYTES_PER_VALUE["f16"] * (settings.context or LONGEST_CONTEXT)
        values *= _lite_llms(settings)
        return Counter({devices["llm"]: round(values * _BYTES_PER_VALUE[_cache_kind(settings, "llm", devices)])})
    sizes: Counter[str] = Counter()
    for stage, device in devices.items():
        if stage == "llm":
            size = _cache_bytes(llm_of(model), settings.context, _cache_kind(settings, stage, devices))
            sizes[device] += size // _cards(settings, stage, device)
        elif isinstance(model, TextModel):
            continue
        elif stage == "tts":
            sizes[device] += _cache_bytes(model.bundle["tts"], 0, _cache_kind(settings, stage, devices))
        elif stage == "apm":
            sizes[device] += _value_bytes(settings, device) * _audio_cache_values(model.bundle)
        elif stage == "flow":
            sizes[device] += _value_bytes(settings, device) * _flow_cache_values(model.bundle)
    return sizes


def free_bytes(device: str, sysfs: Path = SYSFS) -> int | None:
    """None if the driver does not say."""
    if device == "cpu":
        free = psutil.virtual_memory().available
        for name, held in _CGROUP_FILES.items():
            limit = sysfs / "fs/cgroup" / name
            with suppress(OSError, ValueError):
                free = min(free, max(int(limit.read_text()) - _held_bytes(limit.with_name("memory.stat"), held), 0))
        return free
    card = find_card(device, sysfs)
    usage = card.usage() if card else {}
    used = usage.get("hbm_used_mb", usage.get("memory_used_mb"))
    total = usage.get("hbm_total_mb", usage.get("memory_total_mb"))
    return (total - used) << 20 if used is not None and total else None


def seats_that_fit(model: Model, devices: Devices | None = None, sysfs: Path = SYSFS) -> int | None:
    """In the memory that is free now, before the model has loaded. None if that is unknown."""
    weights = weight_bytes(model, devices)
    counts = []
    for device, size in seat_bytes(model, devices).items():
        free = free_bytes(device, sysfs)
        if free is None:
            return None
        counts.append(max(free - weights[device] - WORKING_BYTES, 0) // max(size, 1))
    return min(counts)


def _held_bytes(statistics: Path, key: str) -> int:
    """What the container's processes hold already. Its page cache gives way, and so does not count."""
    with suppress(OSError, ValueError, KeyError):
        return int(dict(line.split() for line in statistics.read_text().splitlines())[key])
    return 0


def _lite_llms(settings: Settings) -> int:
    return 2 if settings.vision else 1


def _devices(model: Model) -> Devices:
    return {stage: placement.device for stage, placement in model.placements.items()}


def _value_bytes(settings: Settings, device: str) -> int:
    """In the modules that run on torch."""
    return 4 if settings.precision == "float32" or (settings.precision is None and device == "cpu") else 2


def _cache_kind(settings: Settings, stage: str, devices: Devices) -> str:
    if backend_of(settings, stage) == "torch":
        return "f32" if _value_bytes(settings, devices[stage]) == 4 else "f16"
    return settings.kv_cache if stage == "llm" else "f16"


def _cards(settings: Settings, stage: str, device: str) -> int:
    """How many share the stage. The first is counted, since it holds the other stages too."""
    return settings.tensor_parallel if stage == "llm" and device != "cpu" else 1


def _torch_decoder_bytes(model: Minicpm | TextModel, stage: str, device: str) -> int:
    file = model.bundle["tts"] if stage == "tts" and isinstance(model, Minicpm) else llm_of(model)
    blocks = sum(math.prod(file.shape(name)) for name in offloaded(file, -1) if name.startswith("blk."))
    head = math.prod(file.shape("token_embd.weight" if stage == "llm" else "emb_code.0.weight"))
    if stage == "llm" and (quant := model.settings.llm_quant):
        return round(blocks * _TORCH_QUANT_BYTES[quant]) + head
    if _keeps_halves(file, model.settings, device):
        return (blocks + head) * 2
    return (blocks + head) * _value_bytes(model.settings, device)


def _keeps_halves(file: ModelFile, settings: Settings, device: str) -> bool:
    """With AVX2, a product in float32 leaves F16 weights as they are."""
    if device != "cpu" or settings.fixed_shapes or b"avx2" not in CPU_INFO.read_bytes().split():
        return False
    return all(file.tensors[name].type_name == "F16" for name in offloaded(file, -1))


def _decoder_bytes(file: ModelFile, device: str, layers: int, quant: str | None) -> Counter[str]:
    assert isinstance(file, GgufFile)
    on_device = offloaded(file, layers)
    sizes: Counter[str] = Counter()
    for name in offloaded(file, -1):
        size = file.tensors[name].nbytes
        if quant:
            kind = "q8_0" if name == "output.weight" else _QUANT_TYPES[quant]
            size = round(math.prod(file.shape(name)) * _BYTES_PER_VALUE[kind])
        sizes[device if name in on_device else "cpu"] += size
    return sizes


def _cache_bytes(file: ModelFile, context: int, kind: str) -> int:
    """An architecture with no attention counts as nothing, and one whose keys we cannot size as its whole width."""
    prefix = f"{file.meta.get('general.architecture')}."
    context = context or file.meta.get(f"{prefix}context_length", 0)
    keys = [name for name in file.tensors if name.endswith(".attn_k.weight")]
    width = sum(file.shape(name)[0] for name in keys)
    if not keys and f"{prefix}attention.head_count" in file.meta:
        width = file.count("blk.") * file.meta.get(f"{prefix}embedding_length", 0)
    return round(2 * context * width * _BYTES_PER_VALUE[kind])


def _audio_cache_values(bundle: Bundle) -> int:
    file = bundle["audio"]
    return 2 * int(file.key("encoder_layers")) * math.prod(file.shape("encoder.positional_embedding"))


def _flow_cache_values(bundle: Bundle) -> int:
    shapes = [bundle["prompt_cache"].shape(f"prompt_cache.{part}_att_cache") for part in ("conformer", "estimator")]
    return sum(first * second * (frames + _FLOW_FRAMES) * size for first, second, frames, size in shapes)
