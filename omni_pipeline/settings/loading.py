"""Settings from a TOML file, the environment and flags, each over the one before."""

from __future__ import annotations

import codecs
import difflib
import logging
import os
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError

from omni_pipeline.errors import OmniError
from omni_pipeline.settings.schema import CONFIG_VERSION, Settings

# In order: a later variable overrides an earlier one.
VARIABLES = {
    "OMNI_TTS_QUEUE": ("stages.tts.queue",),
    "OMNI_T2W_THREADS": ("stages.flow.threads", "stages.vocoder.threads"),
    "OMNI_T2W_PROFILE": ("t2w_profile",),
    "OMNI_T2W_DEVICE": ("stages.flow.device", "stages.vocoder.device"),
    "OMNI_T2M_DEVICE": ("stages.flow.device",),
    "OMNI_VOC_DEVICE": ("stages.vocoder.device",),
    "OMNI_TTS_GPU_LAYERS": ("tts_gpu_layers",),
    "OMNI_STEP_SIZE": ("step_size",),
    "OMNI_ASSISTANT_PROMPT": ("assistant_prompt",),
    "OMNI_SAMPLER_SEED": ("seed",),
}
# Launchers and test suites leave these in the environment of the programs that they start.
_OTHERS_VARIABLES = {"OMNI_SERVER_BIN", "OMNI_DIR", "OMNI_ROOT"}
# Read by `serve`, whose launchers fix its flags.
_SERVER_VARIABLES = {f"OMNI_SERVER_{name}" for name in ("CONFIG", "TOKEN", "ALLOW_REMOTE", "ALLOW_PATHS")}
_PATHS = ("model", "ref_audio", "voice", "voice_models", "omni_root", "omni_build")

_log = logging.getLogger(__name__)


class Choice(NamedTuple):
    name: str  # dotted
    value: Any
    origin: str  # the flag, variable or file, for error messages


def load_settings(
    file: Path | str | None = None, choices: Iterable[Choice] = (), environ: Mapping[str, str] = os.environ
) -> Settings:
    """Read `file`, then the OMNI_* variables, then `choices`. A bad setting is refused by name."""
    chosen: dict[str, Choice] = {}
    in_file = _from_file(Path(file)) if file else ()
    for choice in (*in_file, *_from_environment(environ), *choices):
        _check(choice)
        chosen[choice.name] = choice
    try:
        return Settings().changed({name: choice.value for name, choice in chosen.items()})
    except ValidationError as error:
        raise OmniError(f"{'.'.join(map(str, error.errors()[0]['loc']))} {_reason(error)}".strip()) from None


def setting_names() -> list[str]:
    return [name for name, _ in flatten(Settings().model_dump())]


def flatten(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _check(choice: Choice) -> None:
    names = setting_names()
    if choice.name in _PATHS and "\0" in str(choice.value):
        raise OmniError(f"{choice.origin}: {choice.name} holds a null character")
    if choice.name not in names:
        raise OmniError(f"{choice.origin}: unknown setting {choice.name}{_suggestion(choice.name, names)}")
    try:
        Settings().changed({choice.name: choice.value})
    except ValidationError as error:
        raise OmniError(f"{choice.origin}: {choice.name} {_reason(error)}, not {choice.value!r}") from None
    except RuntimeError:  # from Path.expanduser
        raise OmniError(f"{choice.origin}: {choice.name} names an unknown user's home: {choice.value}") from None


def _reason(error: ValidationError) -> str:
    return error.errors()[0]["msg"].removeprefix("Value error, ").removeprefix("Input ")


def _suggestion(name: str, known: Iterable[str], likeness: float = 0.6) -> str:
    matches = difflib.get_close_matches(name, list(known), 1, likeness)
    return f" (did you mean {matches[0]}?)" if matches else ""


def _from_environment(environ: Mapping[str, str]) -> Iterator[Choice]:
    ours = {*VARIABLES, *_SERVER_VARIABLES}
    unknown = sorted({name for name in environ if name.startswith("OMNI_")} - ours - _OTHERS_VARIABLES)
    if unknown:  # other programs use the prefix too
        listed = ", ".join(name + _suggestion(name, ours, likeness=0.85) for name in unknown)
        _log.warning("warning: unknown environment variables are ignored: %s", listed)
    for variable, names in VARIABLES.items():
        value: object = environ.get(variable)
        if variable == "OMNI_T2W_PROFILE" and str(value).isdecimal():
            value = int(str(value)) > 0  # llama.cpp-omni's users set levels here
        if value not in (None, ""):
            yield from (Choice(name, value, variable) for name in names)


def _from_file(path: Path) -> Iterator[Choice]:
    try:
        raw = path.read_bytes()
        wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        tree = tomllib.loads(raw.decode("utf-16" if wide else "utf-8-sig"))
    except OSError as error:
        raise OmniError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise OmniError(f"{path}: not UTF-8 text; save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise OmniError(f"{path}: not valid TOML: {error}") from None
    version = next((value for name, value in tree.items() if name.lower() == "version"), None)
    if isinstance(version, int) and version > CONFIG_VERSION:
        raise OmniError(f"{path}: config version {version} needs a newer omni_pipeline (this reads {CONFIG_VERSION})")
    seen: set[str] = set()
    for written, value in flatten(tree):
        name = written.lower().replace("-", "_")
        if name in seen:
            raise OmniError(f"{path}: {name} is set twice")
        seen.add(name)
        if name in _PATHS and isinstance(value, str):
            value = Path(value) if value.startswith("~") else path.parent / value
        yield Choice(name, value, str(path))
