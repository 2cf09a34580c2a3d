"""The command line. Each module has `arguments(parser)` and `run(args) -> exit code`."""

from __future__ import annotations

import argparse
import io
import logging
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from omni_pipeline import __version__
from omni_pipeline.errors import OmniError, StalledError
from omni_pipeline.text import one_line

COMMANDS = {
    "duplex": "hold a conversation, and write its speech, transcript and perf report",
    "serve": "be the backend of the official Demo, and serve a page to talk to",
    "say": "read a text aloud, into a WAV file",
    "analyze": "say where a run's time went, or compare runs",
    "evaluate": "score the challenge's accuracy suites, or stand in for its harness's programs",
    "tune": "search queue depths, threads and placement on this host, and write a config",
    "capacity": "find how many conversations this host holds in real time",
    "doctor": "check the devices, the libraries, the model files and the memory",
    "verify": "compare each module on a device with the same module on the CPU",
    "patch": "apply the ggml-cann patches to a source tree",
    "voice": "make a voice's prompt cache from a clip",
    "probe": "run one module on the arrays of a conformance case",
    "download": "fetch the official GGUF release",
    "synth": "write a bundle of seeded weights in the official layout",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {one_line(message)} (see {self.prog} --help)\n")


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    listing = "\n".join(f"  {name:10}{summary}" for name, summary in COMMANDS.items())
    top = _Parser("omni-pipeline", epilog=f"commands:\n{listing}", formatter_class=argparse.RawDescriptionHelpFormatter)
    top.add_argument("--version", action="version", version=__version__)
    top.add_argument("command", choices=COMMANDS, metavar="COMMAND")
    name = top.parse_args(words[:1] or ["--help"]).command
    verbose = False
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a model's words may lie outside the terminal's encoding
    try:
        command = import_module(f"{__name__}.{name}")
        parser = _Parser(f"omni-pipeline {name}", description=COMMANDS[name], allow_abbrev=False)
        parser.add_argument("-v", "--verbose", action="store_true", help="show native libraries' logs, and tracebacks")
        command.arguments(parser)
        args = parser.parse_args(words[1:])
        verbose = args.verbose
        _show_logs(verbose)
        return int(command.run(args))
    except (OmniError, OSError) as error:
        if verbose:
            traceback.print_exc()
        print(f"error: {one_line(str(error))}", file=sys.stderr)
        if isinstance(error, StalledError):
            exit_now(1)
        return 1
    except MemoryError as error:
        if verbose:
            traceback.print_exc()
        print(f"error: out of memory. {one_line(str(error))}".rstrip(), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        exit_now(128 + signal.SIGINT)


def serve_main() -> int:
    """`omni-pipeline-server` is `omni-pipeline serve` for the judge and the Demo, which have one client each."""
    return main(["serve", "--one-client", *sys.argv[1:]])


class _ToStderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(*map(one_line, self.format(record).split("\n")), sep="\n", file=sys.stderr, flush=True)


def _show_logs(verbose: bool) -> None:
    """Our own progress is logged as INFO, and the native libraries' output as DEBUG."""
    handler = _ToStderr()
    handler.setFormatter(logging.Formatter("%(threadName)s: %(message)s" if verbose else "%(message)s"))
    logger = logging.getLogger("omni_pipeline")
    logger.handlers = [handler]
    logger.setLevel(logging.DEBUG if verbose else logging.INFO)


def exit_now(code: int) -> NoReturn:
    """Leave without waiting for threads, which may be loading a model or seconds deep in native code."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)
