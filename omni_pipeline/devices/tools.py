"""Running the host's own programs, such as npu-smi, any of which may be absent, broken or stuck."""

from __future__ import annotations

import os
import subprocess

from omni_pipeline.errors import OmniError
from omni_pipeline.text import one_line

_TIMEOUT_S = 15


class ToolError(OmniError):
    """The program gave no answer."""

    def __init__(self, command: str, reason: str) -> None:
        super().__init__(f"`{command}` failed: {reason}")
        self.reason = reason


def ask(*command: object, timeout_s: float = _TIMEOUT_S) -> str:
    """A program's output."""
    words = [str(word) for word in command]
    shown = " ".join(words)
    try:
        done = subprocess.run(
            words,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=timeout_s,
            env=os.environ | {"LC_ALL": "C"},
        )
    except FileNotFoundError:
        raise ToolError(shown, f"{words[0]} is not on PATH") from None
    except OSError as error:
        raise ToolError(shown, str(error.strerror)) from None
    except subprocess.TimeoutExpired:
        raise ToolError(shown, f"no answer in {timeout_s:.0f} s") from None
    if done.returncode:
        said = (done.stderr.strip() or done.stdout.strip() or f"status {done.returncode}").splitlines()[-1]
        raise ToolError(shown, one_line(said).strip())
    return done.stdout


def labelled(text: str) -> dict[str, str]:
    """Lines of `label : value`. A value may hold colons."""
    pairs = (line.partition(":") for line in text.splitlines())
    return {label.strip(): value.strip() for label, colon, value in pairs if colon}
