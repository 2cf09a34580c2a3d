"""Applies patches/ggml-cann/ to a source tree: all that it lacks, or nothing.

They are ordinary unified diffs against llama-cpp-python. To fit llama.cpp-omni too, a hunk is looked for
anywhere in the function that its `@@` line names, and at any indentation. A patch's `Present-if` pattern
recognises, in the function of its last hunk, the same fix in other words.
"""

from __future__ import annotations

import re
import shutil
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from omni_pipeline.errors import OmniError
from omni_pipeline.files import replacing

PatchState = Literal["present", "missing", "not needed"]

_PACKAGE = Path(__file__).parents[2]
_VENDORED = "vendor/llama.cpp/"
_BACKEND = "ggml/src/ggml-cann/ggml-cann.cpp"


class _MisfitError(Exception):
    """A hunk has no place in the file."""


@dataclass(frozen=True)
class _Hunk:
    function: str  # empty: anywhere in the file
    rows: list[str]  # each begins with a space, + or -

    def apply(self, lines: list[str]) -> bool:
        """Change `lines` in place, unless they have the change already."""
        if self._find(lines, " +"):
            return False
        places = self._find(lines, " -")
        if len(places) != 1:
            problem = "occur more than once" if places else "have changed"
            raise _MisfitError(f"the lines that it expects in {self.function or 'the file'} {problem}")
        at = places[0]
        ours, theirs = next((row, lines[at + n]) for n, row in enumerate(self._side(" -")) if row.strip())
        indent = " " * (_depth(theirs) - _depth(ours))
        ending = "\r" if theirs.endswith("\r") else ""
        for row in self.rows:
            if row[0] == "-":
                del lines[at]
                continue
            if row[0] == "+":
                lines.insert(at, (indent + row[1:]).rstrip() + ending)
            at += 1
        return True

    def scope(self, lines: list[str]) -> range:
        if not self.function:
            return range(len(lines))
        for first, line in enumerate(lines):
            if re.match(rf"\w.*\b{self.function}\([^;]*$", line):
                return range(first, next((n for n in range(first, len(lines)) if lines[n].startswith("}")), first))
        raise _MisfitError(f"there is no function {self.function}")

    def _side(self, marks: str) -> list[str]:
        return [row[1:] for row in self.rows if row[0] in marks]

    def _find(self, lines: list[str], marks: str) -> list[int]:
        wanted = [row.strip() for row in self._side(marks)]
        return [at for at in self.scope(lines) if [line.strip() for line in lines[at : at + len(wanted)]] == wanted]


class Patch:
    def __init__(self, path: Path) -> None:
        header, _, diff = path.read_text(encoding="utf-8").partition("\n--- a/")
        self.name = path.stem
        self.file = diff.partition("\n")[0]
        self._present_if = re.findall(r"^Present-if: (.*)", header, re.M)
        parts = (part.splitlines() for part in re.split(r"^@@ .*? @@", diff, flags=re.M)[1:])
        self._hunks = [_Hunk(title.strip(), [row or " " for row in rows]) for title, *rows in parts]

    def apply(self, lines: list[str]) -> PatchState:
        function = "\n".join(lines[at].partition("//")[0] for at in self._hunks[-1].scope(lines))
        if any(re.search(pattern, function, re.S) for pattern in self._present_if):
            return "present"
        changed = [hunk.apply(lines) for hunk in self._hunks]
        return "missing" if any(changed) else "present"


def patch_folder() -> Path:
    """Where the patches are: inside the package in a wheel, and beside it in a checkout."""
    inside = _PACKAGE / "patches/ggml-cann"
    return inside if inside.is_dir() else _PACKAGE.parent / "patches/ggml-cann"


def patch_tree(tree: Path, *, write: bool = True) -> dict[str, PatchState]:
    """Apply the patches that `tree` lacks, and return each one's state before the call."""
    vendored = (tree / _VENDORED / _BACKEND).is_file()
    if not vendored and not (tree / _BACKEND).is_file():
        raise OmniError(f"{tree}: neither an unpacked llama-cpp-python nor a llama.cpp-omni tree (no {_BACKEND})")
    patches = [Patch(path) for path in sorted(patch_folder().glob("*.patch"))]
    if not patches:
        raise OmniError(f"this installation has lost its patches ({patch_folder()}): install omni_pipeline again")
    files: dict[Path, list[str]] = {}
    states: dict[str, PatchState] = {}
    changed = set()
    misfits = []
    for patch in patches:
        if not vendored and not patch.file.startswith(_VENDORED):
            states[patch.name] = "not needed"
            continue
        path = tree / (patch.file if vendored else patch.file.removeprefix(_VENDORED))
        if path not in files:
            files[path] = path.read_bytes().decode(errors="surrogateescape").split("\n")
        try:
            states[patch.name] = patch.apply(files[path])
        except _MisfitError as error:
            misfits.append(f"{patch.name} does not fit {path.name}: {error}")
        if states.get(patch.name) == "missing":
            changed.add(path)
    if misfits:
        raise OmniError(f"{tree}: {'; '.join(misfits)}. Nothing was changed")
    if write:
        _replace({path.resolve(): "\n".join(files[path]).encode(errors="surrogateescape") for path in changed})
    return states


def _replace(contents: dict[Path, bytes]) -> None:
    """Write files. Every new one is whole before any takes its place."""
    with ExitStack() as stack:
        for path, content in contents.items():
            partial = stack.enter_context(replacing(path))
            partial.write_bytes(content)
            shutil.copymode(path, partial)


def _depth(line: str) -> int:
    return len(line) - len(line.lstrip(" "))
