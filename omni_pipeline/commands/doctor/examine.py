"""Every check, in the order in which their findings should be mended."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path

from omni_pipeline.backends import backend_of
from omni_pipeline.commands.doctor import capacity, software
from omni_pipeline.commands.doctor.finding import Finding, error, ok, warning
from omni_pipeline.commands.doctor.hardware import Hardware
from omni_pipeline.devices.placing import arrange, device_asked
from omni_pipeline.errors import OmniError
from omni_pipeline.minicpm.bundle import LLM_FILE, Bundle
from omni_pipeline.recipes import find_model
from omni_pipeline.recipes.minicpm import Minicpm
from omni_pipeline.recipes.model import Model
from omni_pipeline.settings import Settings
from omni_pipeline.weights.hf_folder import find_hf_folder


def examine(settings: Settings, hardware: Hardware, sysfs: Path) -> Iterator[Finding]:
    fault = None
    try:
        model = find_model(settings)
    except OmniError as unusable:  # the host is still worth examining, for the stages of MiniCPM-o
        model = Minicpm(settings, Bundle(Path(LLM_FILE)))
        fault = unusable
    settings = model.settings
    devices = _meant_devices(model, hardware)
    with_torch = {stage: device for stage, device in devices.items() if backend_of(settings, stage) != "omni"}
    with_llama = [stage for stage in ("llm", "tts") if stage in devices and backend_of(settings, stage) == "builtin"]
    cards = sorted(set(devices.values()) - {"cpu"})
    npus = [card for card in cards if card.startswith("npu")]

    yield from hardware.check_host()
    if not cards:
        yield ok("device", "the CPU: no driver lists an NPU or a GPU" if settings.device == "auto" else "the CPU")
    if len(npus) > 1:
        yield error("device", f"the stages name {' and '.join(npus)}", "a process can use one NPU only")
    if npus:
        yield from hardware.check_npu(int(npus[0].partition(":")[2]))
        yield from software.check_variables()
        yield from software.check_cann(with_torch=npus[0] in with_torch.values())
    if with_torch:
        for device in sorted(set(with_torch.values()) - {"cpu"}) or ["cpu"]:
            yield from software.check_torch(device)
    if decoders := [devices[stage].partition(":")[0] for stage in with_llama]:
        yield from software.check_llama(max(decoders))  # "cpu" sorts first
    yield from software.check_omni(settings, needed=len(with_torch) < len(devices))

    if fault:
        is_folder = settings.model is not None and find_hf_folder(settings.model) is not None
        about_model = capacity.model_fault(fault, text_only=is_folder)
    else:
        about_model = capacity.check_model(model, devices)
    yield about_model
    if about_model.level == "ok" and isinstance(model, Minicpm):
        yield capacity.check_reference(model)
    yield _check_numa(settings, devices, sysfs)
    yield from capacity.check_memory(model if about_model.level == "ok" else None, devices, sysfs)


def _meant_devices(model: Model, hardware: Hardware) -> dict[str, str]:
    """Where each stage would run if all were well: `auto` is the card that is fitted, usable or not."""
    fitted = hardware.fitted_kind()
    kinds = {"auto": fitted or "cpu", "gpu": fitted or "cuda"}
    devices = {}
    for stage in model.stages:
        kind, _, index = device_asked(model.settings, stage).partition(":")
        kind = kinds.get(kind, kind)
        devices[stage] = kind if kind == "cpu" else f"{kind}:{int(index or 0)}"
    return devices


def _check_numa(settings: Settings, devices: Mapping[str, str], sysfs: Path) -> Finding:
    try:
        placements = arrange(settings, devices, sysfs)
    except OmniError as fault:
        return error("NUMA", str(fault), "use --numa-node auto, and name only CPUs that this process may use")
    reason = placements["llm"].reason
    if reason.startswith("not pinned"):
        return warning("NUMA", reason, "give the container the card's CPUs (docker --cpuset-cpus), or pass --numa-node")
    groups: dict[str, list[str]] = {}
    for stage, placement in placements.items():
        groups.setdefault(str(placement), []).append(stage)
    stages = "; ".join(f"{', '.join(names)}: {where}" for where, names in groups.items())
    return ok("NUMA", f"{reason or 'no node to choose'}; {stages}")
