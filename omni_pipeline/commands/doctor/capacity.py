"""The model files, and whether they fit in memory."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path

from omni_pipeline.backends import backend_of, check_llm
from omni_pipeline.commands.doctor.finding import Finding, error, ok, warning
from omni_pipeline.devices.ggml import offloaded
from omni_pipeline.errors import OmniError
from omni_pipeline.media.recording import read_voice
from omni_pipeline.recipes.memory import WORKING_BYTES, free_bytes, llm_of, seat_bytes, seats_that_fit, weight_bytes
from omni_pipeline.recipes.minicpm import Minicpm
from omni_pipeline.recipes.model import Model
from omni_pipeline.recipes.text import TextModel

_GB = 1e9
_LESS = "stop other work, lower -c or --conversations, or pass --no-vision"


def check_model(model: Model, devices: Mapping[str, str]) -> Finding:
    if not isinstance(model, Minicpm | TextModel):
        return ok("model", "none named, so `lite` would run; -m checks MiniCPM-o's files")
    settings, llm = model.settings, llm_of(model)
    try:
        model.check()
        check_llm(llm, settings, devices["llm"])
    except OmniError as fault:
        return model_fault(fault, text_only=isinstance(model, TextModel))
    kinds = ", ".join(sorted({llm.tensors[name].type_name for name in offloaded(llm, -1)}))
    if settings.llm_quant:
        kinds += f", to run as {settings.llm_quant}"
    if isinstance(model, TextModel):
        return ok("model", f"{llm.path} ({kinds}) is whole, and is a text-only model")
    return ok("model", f"{llm.path} ({kinds}) and the files beside it are whole, and match")


def check_reference(model: Minicpm) -> Finding:
    mend = "`omni-pipeline download` fetches the makers' own, and --ref-audio names another"
    if model.reference_voice is None:
        return warning("reference", "the prompt has no reference voice, and the makers always give one", mend)
    try:
        read_voice(model.reference_voice)
    except OmniError as fault:
        return error("reference", str(fault), mend)
    return ok("reference", f"the voice in the prompt is {model.reference_voice}")


def model_fault(fault: OmniError, *, text_only: bool) -> Finding:
    if text_only:
        return error("model", str(fault), "docs/models.md lists the text models that each backend runs")
    return error("model", str(fault), "`omni-pipeline download` fetches the F16 release, and resumes")


def check_memory(model: Model | None, devices: Mapping[str, str], sysfs: Path) -> Iterator[Finding]:
    """Without a model that can be used, only what is free."""
    weights = weight_bytes(model, devices) if model else Counter()
    seat = seat_bytes(model, devices) if model else Counter()
    seats = model.settings.conversations if model else 0
    for device in dict.fromkeys(["cpu", *sorted(devices.values())]):
        if (free := free_bytes(device, sysfs)) is not None:
            yield _fit(device, weights[device] + seats * seat[device], free)
    if model and (fit := seats_that_fit(model, devices, sysfs)) is not None:
        detail = (
            f"each takes {seat.total() / _GB:.2f} GB, and {fit} fit; `omni-pipeline capacity` finds how many keep up"
        )
        on_omni = any(backend_of(model.settings, stage) == "omni" for stage in devices)
        if on_omni and seats > 1:
            yield error("conversations", "the omni backend has one seat", "use the builtin backend for more")
        else:
            yield ok("conversations", "the omni backend has one seat" if on_omni else detail)


def _fit(device: str, needed: int, free: int) -> Finding:
    detail = f"{'the host' if device == 'cpu' else device} has {free / _GB:.1f} GB free"
    if not needed:
        return ok("memory", detail)
    detail += f"; weights and caches take {needed / _GB:.1f} GB"
    mend = _LESS if device == "cpu" else f"{_LESS}, or choose another card"
    if needed > free:
        return error("memory", detail, mend)
    return warning("memory", detail, mend) if needed + WORKING_BYTES > free else ok("memory", detail)
