"""Finds the fields of a message that nothing reads, which are most often misspelt settings."""

from __future__ import annotations

import difflib
from collections.abc import Iterator
from functools import cache

from pydantic import AliasChoices, AliasPath

from omni_pipeline.server.wire import Json, Wire

_LONGEST_NAME = 60
# The Demo's pages and worker send these, and docs/protocols.md says that they have no effect.
_PASSED_OVER = {
    "payload.max_slice_nums",
    "payload.config.chunk_ms",
    "payload.config.ls_mode",
    "input.omni_mode",
    "input.tts.mode",
    "input.use_tts_template",
}
_ENVELOPE = {"type", "event_id", "session_id"}


def unknown_fields(message: Json, key: str, model: type[Wire]) -> Iterator[str]:
    """A notice for each field that the message has beyond those of `model`, which is read from under `key`."""
    known = _paths(model, key) | _PASSED_OVER | _ENVELOPE
    for path in _strays(message, "", known):
        name = path.rpartition(".")[2][:_LONGEST_NAME]
        by_name = {each.rpartition(".")[2]: each for each in sorted(_paths(model, key), key=len, reverse=True)}
        hint = "".join(f"; did you mean {by_name[each]}?" for each in difflib.get_close_matches(name, by_name, 1, 0.75))
        yield f"{path[:_LONGEST_NAME]} is not a field of {message['type']}, and has no effect{hint}"


@cache
def _paths(model: type[Wire], prefix: str) -> frozenset[str]:
    paths: set[str] = set()
    for name, field in model.model_fields.items():
        if isinstance(field.validation_alias, AliasChoices):
            aliases = [each for each in field.validation_alias.choices if isinstance(each, AliasPath)]
            paths.update(".".join([prefix, *map(str, alias.path)]) for alias in aliases)
        elif isinstance(field.default, Wire):
            paths |= _paths(type(field.default), f"{prefix}.{name}")
        else:
            paths.add(f"{prefix}.{name}")
    return frozenset(paths)


def _strays(fields: Json, prefix: str, known: frozenset[str]) -> Iterator[str]:
    for name, value in fields.items():
        path = prefix + name
        if value is None or path in known:
            continue
        if isinstance(value, dict) and any(each.startswith(f"{path}.") for each in known):
            yield from _strays(value, f"{path}.", known)
        else:
            yield path
