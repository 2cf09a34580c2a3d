"""`probe`: one module on the arrays of a conformance case, loaded as a conversation loads it."""

from __future__ import annotations

import argparse
import re
import zipfile
from pathlib import Path
from typing import NoReturn

import numpy as np

from omni_pipeline.commands.options import add_settings, read_settings
from omni_pipeline.conformance.probes import PROBES, Arrays, probe, probed_model
from omni_pipeline.engine.engine import share_process
from omni_pipeline.errors import OmniError

# As torch says it on a CPU, a GPU and an NPU, and as onnxruntime does.
_NO_MEMORY = re.compile(r"out of memory|allocate memory|not enough memory|bad_alloc", re.IGNORECASE)


class _Case(Arrays):
    """A file's arrays, which name the one that is missing."""

    def __init__(self, path: Path, arrays: Arrays) -> None:
        super().__init__(arrays)
        self._path = path

    def __missing__(self, name: str) -> NoReturn:
        raise OmniError(f"{self._path}: this probe needs an array named {name!r}")


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("module", choices=PROBES)
    parser.add_argument("--in", dest="source", type=Path, required=True, metavar="X.npz")
    parser.add_argument("--out", type=Path, required=True, metavar="Y.npz")
    add_settings(parser, conversation=False)


def run(args: argparse.Namespace) -> int:
    model = probed_model(read_settings(args), [args.module], "probe")
    inputs = _read(args.source)
    if args.out.exists() and args.out.samefile(args.source):
        raise OmniError(f"{args.out} is the input, and would be overwritten")
    share_process()
    try:
        outputs = probe(model, args.module, inputs)
    except OmniError:
        raise
    except Exception as error:
        raise _failure(args.module, args.source, error) from error
    with args.out.open("wb") as file:
        np.savez(file, allow_pickle=False, **outputs)
    return 0


def _failure(module: str, source: Path, error: Exception) -> OmniError:
    """The libraries raise the same types for a bad shape as for a fault of the device, so their own words are given."""
    detail = f"{type(error).__name__}: {error}"
    if _NO_MEMORY.search(detail) or isinstance(error, MemoryError):
        return OmniError(f"the {module} module ran out of memory: {detail}")
    return OmniError(f"the {module} module failed on {source}: {detail}")


def _read(path: Path) -> Arrays:
    try:
        with np.load(path) as archive:
            return _Case(path, dict(archive))
    except OSError as error:
        raise OmniError(f"{path}: {error.strerror or error}") from None
    except MemoryError as error:
        raise OmniError(f"ran out of memory while reading {path}: {error}") from None
    except (ValueError, TypeError, EOFError, zipfile.BadZipFile):
        raise OmniError(f"{path}: not an .npz archive of arrays") from None
