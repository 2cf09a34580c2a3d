"""Turns the placement settings into a checked `Placement` for each stage, on a device that its backend has."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache
from pathlib import Path

from omni_pipeline.backends import backend_of
from omni_pipeline.devices.choice import resolve_device
from omni_pipeline.devices.placing import arrange, device_asked
from omni_pipeline.runtime.placement import SYSFS, Placement
from omni_pipeline.settings import Settings


def place(settings: Settings, stages: Iterable[str], sysfs: Path = SYSFS) -> dict[str, Placement]:
    """This also sets the process up for the devices, so it comes before any stage opens."""
    resolve = cache(resolve_device)
    devices = {name: resolve(device_asked(settings, name), built_for(settings, name)) for name in stages}
    return arrange(settings, devices, sysfs)


def built_for(settings: Settings, stage: str) -> str | None:
    """The kind of device that the stage's llama.cpp-omni build has. None for a stage on another backend."""
    if backend_of(settings, stage) != "omni":
        return None
    from omni_pipeline.backends.omni.build import find_build

    return find_build(settings).device_kind
