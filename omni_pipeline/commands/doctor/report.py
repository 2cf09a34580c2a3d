"""`doctor --report`: one file with what it takes to help someone whose card misbehaves."""

from __future__ import annotations

import json
import os
import platform
import shutil
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from omni_pipeline.commands.doctor.finding import Finding
from omni_pipeline.commands.doctor.hardware import Hardware
from omni_pipeline.commands.doctor.redaction import HIDDEN, is_secret, redact
from omni_pipeline.devices.ascend.toolkit import VERSION_FILES
from omni_pipeline.devices.tools import ToolError, ask
from omni_pipeline.errors import OmniError
from omni_pipeline.files import replacing
from omni_pipeline.recorder.host import describe_host, versions
from omni_pipeline.settings import Settings

_KIND = "omni_pipeline doctor report"
_VERSION = 1

# Only the variables that change how a card or a library behaves. Ours show in the settings.
_VARIABLE_PREFIXES = (
    "ASCEND_",
    "ACL_",
    "GGML_",
    "LLAMA_",
    "TORCH_",
    "PYTORCH_",
    "CUDA_",
    "NVIDIA_",
    "OMP_",
    "GOMP_",
    "KMP_",
)
_VARIABLES = ("CMAKE_ARGS", "CPU_AFFINITY_CONF", "LD_LIBRARY_PATH", "LD_PRELOAD", "PYTHONPATH", "TASK_QUEUE_ENABLE")
_HOST_FILES = ("/etc/os-release", "/usr/local/Ascend/driver/version.info", "/proc/driver/nvidia/version")
_LAST_LINES = 60  # of a file
_LAST_BYTES = 1 << 16
_CANN_LOGS = 3  # the newest; each process writes its own


def check_destination(path: Path) -> None:
    """Before the checks, which can take minutes."""
    if not os.access(path.parent, os.W_OK):
        raise OmniError(f"cannot write {path}: its folder is missing or read-only")
    if path.exists() and not _is_report(path):
        raise OmniError(f"{path} exists, and is not an earlier report; name another file")


def write_report(path: Path, settings: Settings, hardware: Hardware, findings: Sequence[Finding]) -> None:
    libc = " ".join(platform.libc_ver())
    body = {
        "findings": [finding._asdict() for finding in findings],
        "devices": list(hardware.devices()),
        "host": describe_host() | {"machine": platform.machine(), "kernel": platform.release(), "libc": libc},
        "versions": versions(),
        "settings": _without_prompts(settings),
        "variables": _variables(),
        "commands": {" ".join(command): _answer(command) for command in _commands(hardware)},
        "device_nodes": sorted(str(node) for name in ("davinci*", "nvidia*") for node in Path("/dev").glob(name)),
        "files": {str(file): _last_lines(file) for file in _files()},
        "packages": sorted({f"{each.name}=={each.version}" for each in metadata.distributions()}, key=str.lower),
    }
    report = {"kind": _KIND, "version": _VERSION} | {name: _redacted(part) for name, part in body.items()}
    with replacing(path) as partial:
        partial.write_text(json.dumps(report, indent=1) + "\n")


def _is_report(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return _KIND.encode() in file.read(100)


def _without_prompts(settings: Settings) -> dict[str, object]:
    values = settings.model_dump(mode="json")
    return values | {name: HIDDEN for name, value in values.items() if name.endswith("_prompt") and value}


def _variables() -> dict[str, str]:
    names = sorted(name for name in os.environ if name.startswith(_VARIABLE_PREFIXES) or name in _VARIABLES)
    return {name: HIDDEN if is_secret(name) else os.environ[name] for name in names}


def _commands(hardware: Hardware) -> list[list[str]]:
    lines = ["lscpu", "c++ --version", "nvcc --version", "nvidia-smi", "nvidia-smi topo -m"]
    lines += ["npu-smi info", "npu-smi info -m", "npu-smi info -t topo"]
    for card in sorted({chip.card for chip in hardware.chips}):
        lines += [f"npu-smi info -t {topic} -i {card}" for topic in ("board", "health", "usages")]
    return [words for words in map(str.split, lines) if shutil.which(words[0])]


def _answer(command: Sequence[str]) -> list[str]:
    try:
        return ask(*command).splitlines()
    except ToolError as error:
        return [str(error)]


def _files() -> Iterable[Path]:
    """What states the system's and CANN's versions, set-up's logs, and CANN's own logs of errors."""
    files = [Path(name) for name in _HOST_FILES]
    if home := os.environ.get("ASCEND_TOOLKIT_HOME"):
        files += [path for pattern in VERSION_FILES for path in sorted(Path(home).glob(pattern))]
    files += sorted(Path(sys.prefix).glob("logs/*.log"))
    cann_logs = Path(os.environ.get("ASCEND_PROCESS_LOG_PATH") or Path.home() / "ascend/log")
    with suppress(OSError):  # the runtime removes its old logs
        files += sorted(cann_logs.glob("debug/plog/*.log"), key=lambda path: path.stat().st_mtime)[-_CANN_LOGS:]
    return filter(os.path.isfile, files)


def _last_lines(path: Path) -> list[str]:
    try:
        with path.open("rb") as file:
            start = file.seek(max(path.stat().st_size - _LAST_BYTES, 0))
            lines = file.read().decode(errors="replace").splitlines()
    except OSError as error:
        return [f"cannot be read: {error.strerror}"]
    if start:
        del lines[:1]  # a secret that has lost its beginning would not be recognised
    return lines[-_LAST_LINES:]


def _redacted(part: object) -> object:
    if isinstance(part, str):
        return redact(part)
    if isinstance(part, dict):
        return {redact(name): _redacted(value) for name, value in part.items()}
    if isinstance(part, list | tuple):
        return [_redacted(each) for each in part]
    return part
