"""How many seats a server has when the user does not say, and what they cost."""

from __future__ import annotations

from omni_pipeline.recipes import find_model
from omni_pipeline.recipes.memory import seat_bytes, seats_that_fit
from omni_pipeline.settings import Settings

DEFAULT_SEATS = 4


def with_default_seats(settings: Settings, *, runs_here: bool = True) -> Settings:
    """`DEFAULT_SEATS`, or as many as fit this machine's free memory if the engine `runs_here`."""
    if "conversations" in settings.model_fields_set or settings.backend == "omni":
        return settings
    fitting = seats_that_fit(find_model(settings)) if runs_here else None
    seats = DEFAULT_SEATS if fitting is None else max(1, min(fitting, DEFAULT_SEATS))
    return settings.changed({"conversations": seats})


def describe_seats(settings: Settings) -> str:
    if settings.backend == "omni":
        return "1 seat: the omni backend holds one conversation at a time, and the builtin backend many"
    count = settings.conversations
    sizes = seat_bytes(find_model(settings))
    each = " and ".join(f"{size / 1e6:.0f} MB on {device}" for device, size in sizes.items())
    if count == 1:
        return f"1 seat, of up to {each}; --conversations adds more"
    return f"{count} seats, each of up to {each}: {count * sizes.total() / 1e6:.0f} MB in all"
