"""What `doctor` says about a build. A child process loads it, since its ggml must be alone and may abort."""

from __future__ import annotations

import json
import re
import subprocess
import sys
from pathlib import Path

from omni_pipeline.backends.omni.build import GGML_VERSION, REVISION, Build, find_build, holds_tree, tree_root
from omni_pipeline.backends.omni.library import Library
from omni_pipeline.errors import OmniError
from omni_pipeline.settings import Settings

_PATIENCE_S = 120


def has_build(settings: Settings) -> bool:
    """Whether the user has named a build, or put a tree in the default place."""
    return bool(settings.omni_root or settings.omni_build) or holds_tree(tree_root(settings))


def report_build(settings: Settings) -> dict[str, str]:
    build = find_build(settings)
    shim = build.shim()
    return {
        "tree": str(build.root),
        "revision": f"fits {REVISION}",
        "libraries": str(build.libraries),
        "build type": _build_type(build),
        "ggml": GGML_VERSION,
        "shim": str(shim),
        "devices": ", ".join(f"{name} ({text.strip()})" for name, text in _devices(build, shim).items()),
    }


def _build_type(build: Build) -> str:
    for cache in (build.libraries.parent / "CMakeCache.txt", build.libraries / "CMakeCache.txt"):
        if cache.is_file() and (found := re.search(rb"^CMAKE_BUILD_TYPE:\w+=(\w+)", cache.read_bytes(), re.M)):
            return found[1].decode()
    return "unknown"


def _devices(build: Build, shim: Path) -> dict[str, str]:
    command = [sys.executable, "-m", __name__, str(build.root), str(build.libraries), str(shim)]
    try:
        done = subprocess.run(command, capture_output=True, errors="replace", timeout=_PATIENCE_S)
    except subprocess.TimeoutExpired:
        raise OmniError(f"the build in {build.libraries} did not load within {_PATIENCE_S} s") from None
    if done.returncode:
        cause = (done.stderr.strip().splitlines() or ["no message"])[-1]
        if done.returncode < 0:
            cause = f"the build in {build.libraries} died of signal {-done.returncode} as it loaded: {cause}"
        raise OmniError(cause)
    return dict(json.loads(done.stdout.splitlines()[-1]))


if __name__ == "__main__":
    root, libraries, shim = map(Path, sys.argv[1:])
    try:
        print("\n" + json.dumps(Library(Build(root, libraries), shim).devices))
    except OmniError as error:
        sys.exit(str(error))
