"""The environment that set-up fills: what it holds, and what its pip can reach."""

from __future__ import annotations

import json
import re
import subprocess
import tomllib
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from importlib import metadata
from pathlib import Path

FOLDER = Path(".venv")
LOGS = FOLDER / "logs"
PYTHON = str(FOLDER / "bin/python")
PIP = (PYTHON, "-m", "pip", "--disable-pip-version-check")
LLAMA_RECORD = FOLDER / "llama-build.json"  # every build of llama-cpp-python has the same version

_PATIENCE_S = 60


@dataclass(frozen=True)
class Contents:
    versions: dict[str, str] = field(default_factory=dict)  # by the package's name, in lower case with hyphens
    llama_build: str = ""  # the `mark` of the LlamaBuild that is installed


def contents() -> Contents:
    packages = metadata.distributions(path=[str(site) for site in FOLDER.glob("lib/*/site-packages")])
    versions = {re.sub(r"[-_.]+", "-", each.name).lower(): each.version for each in packages if each.name}
    return Contents(versions, read_record(LLAMA_RECORD).get("mark", ""))


@cache
def offered(package: str, index: str | None) -> list[str]:
    """The versions that this Python could install from `index`, or for None from pip's own sources.

    pip is asked, so that its mirrors, proxies and certificates apply. A source that does not answer offers none.
    """
    command = [*PIP, "index", "versions", package, "--retries", "1", "--timeout", "10"]
    if index:
        print("Asking PyTorch's index for a build; TORCH_INDEX=off leaves it out.", flush=True)  # it may take a while
        command += ["--no-index", "--find-links", index]
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=_PATIENCE_S)
    except subprocess.TimeoutExpired:
        return []
    if not index:
        LOGS.mkdir(exist_ok=True)
        (LOGS / "index.log").write_text(done.stdout + done.stderr)
    listing = re.search(r"^Available versions: (.*)", done.stdout, re.M)
    return listing[1].split(", ") if listing else []


def requirements(extra: str | None = None) -> list[str]:
    """Those of an extra in pyproject.toml, or else the project's own."""
    project = tomllib.loads(Path("pyproject.toml").read_text(encoding="utf-8"))["project"]
    return list(project["optional-dependencies"][extra] if extra else project["dependencies"])


def read_record(path: Path) -> dict[str, str]:
    """One of set-up's own notes in .venv. Without it, set-up only does more work."""
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads(path.read_bytes()))
    return {}
