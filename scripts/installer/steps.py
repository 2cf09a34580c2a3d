"""Runs steps side by side, each with a log, and shows how far they are."""

from __future__ import annotations

import os
import re
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from omni_pipeline.errors import OmniError
from scripts.installer.venv import LOGS

_POLL_S = 0.05
_REDRAW_S = 0.5
_NEW_LINE_S = 15  # where the output is not a terminal
_GRACE_S = 5
_STATES = {
    r"\[ *([0-9]+/[0-9]+|[0-9]+%)\] ": r"compiling [\1]",  # Ninja's and Make's
    r"Collecting ": "fetching",
    r"Downloading (?:\S*/)?([^/\s]+?)-[0-9]\S* \(([0-9.]+ [MG]B)\)": r"fetching \1 (\2)",
    r"Installing collected ": "unpacking",
    r"downloading \S+ of (\S+/\S+)": r"downloading \1",
}


@dataclass(frozen=True)
class Command:
    words: Sequence[str]
    variables: Mapping[str, str] = field(default_factory=dict)
    may_fail: bool = False
    advice: str = ""  # what to do after a failure, before trying again


class _Step:
    """Commands that run one after another."""

    def __init__(self, name: str, commands: Sequence[Command]) -> None:
        self.name = name
        self._log = LOGS / f"{name}.log"
        self._left = list(commands)  # the first is the one that runs
        self._process: subprocess.Popen[bytes] | None = None
        self._start = 0  # of the running command's part of the log
        self._log.write_bytes(b"")

    def advance(self) -> bool:
        """Start the next command if the last has ended. False once there is none."""
        if self._process:
            if self._process.poll() is None:
                return True
            command = self._left.pop(0)
            if self._process.returncode and not command.may_fail:
                advice = f"{command.advice}, " if command.advice else ""
                problem = f"could not install {self.name} ({cause_in(self._output())})"
                raise OmniError(f"{problem}; see {self._log}, {advice}then run the command again")
            self._process = None
        if not self._left:
            return False
        with self._log.open("ab") as log:
            self._start = log.tell()
            self._process = subprocess.Popen(
                self._left[0].words,
                env={**os.environ, **self._left[0].variables},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                process_group=0,  # so that `stop` reaches its compilers too
            )
        return True

    def state(self) -> str:
        return state_in(self._output())

    def stop(self) -> None:
        if self._process is None:
            return
        deadline = time.monotonic() + _GRACE_S
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGTERM)
            while time.monotonic() < deadline:  # Ninja needs a moment to pass the signal on to its compilers
                self._process.poll()
                os.killpg(self._process.pid, 0)
                time.sleep(_POLL_S)

    def _output(self) -> list[str]:
        with self._log.open("rb") as log:
            log.seek(self._start)
            return [line.strip() for line in log.read().decode(errors="replace").splitlines()]


def run_steps(commands: Mapping[str, Sequence[Command]]) -> None:
    """The first step to fail stops the others."""
    LOGS.mkdir(exist_ok=True)
    steps = [_Step(name, each) for name, each in commands.items()]
    on_terminal = sys.stdout.isatty()
    interval = _REDRAW_S if on_terminal else _NEW_LINE_S
    began = shown = time.monotonic()
    try:
        while running := [step for step in steps if step.advance()]:
            time.sleep(_POLL_S)
            if time.monotonic() - shown >= interval:
                shown = time.monotonic()
                _show(running, int(shown - began), on_terminal)
    finally:
        for step in steps:
            step.stop()
        if on_terminal:
            with suppress(OSError):  # the terminal may have hung up
                print("\r\033[K", end="", flush=True)


def _show(steps: Sequence[_Step], seconds: int, on_terminal: bool) -> None:
    line = "  ".join([f"{seconds // 60}:{seconds % 60:02}", *(f"{step.name}: {step.state()}" for step in steps)])
    if on_terminal:
        print(f"\r\033[K{line[: shutil.get_terminal_size().columns - 1]}", end="", flush=True)
    else:
        print(line, flush=True)


def state_in(lines: Sequence[str]) -> str:
    """What a command is doing, by the last line of its output that tells."""
    for line in reversed(lines):
        for pattern, state in _STATES.items():
            if found := re.match(pattern, line):
                return found.expand(state)
    return "working"


def cause_in(lines: Sequence[str]) -> str:
    """The first error. pip's own "subprocess-exited-with-error" says nothing; the compiler's or CMake's line does."""
    for line, following in zip(lines, [*lines[1:], ""], strict=False):
        if "CMake Error" in line:
            return (following or line)[:300]
        if re.search(r"error: |^ERROR: |Error: ", line) and "subprocess-exited-with-error" not in line:
            return re.sub(r"^.*(error|ERROR): ", "", line)[:300]
    return "no reason given"
