"""`probe`: one module on the arrays of a conformance case, loaded as a conversation loads it."""

from __future__ import annotations

import argparse
import zipfile
from pathlib import Path

import numpy as np

from omni_pipeline.commands.options import add_settings, read_settings
from omni_pipeline.conformance.probes import PROBES, Arrays, probe, probed_model
from omni_pipeline.engine.engine import share_process
from omni_pipeline.errors import OmniError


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
    except KeyError as error:
        raise OmniError(f"{args.source}: the {args.module} probe needs an array named {error}") from None
    except (ValueError, IndexError, TypeError, RuntimeError) as error:
        raise OmniError(f"{args.source}: its arrays do not suit the {args.module} module: {error}") from error
    with args.out.open("wb") as file:
        np.savez(file, allow_pickle=False, **outputs)
    return 0


def _read(path: Path) -> Arrays:
    try:
        with np.load(path) as archive:
            return dict(archive)
    except OSError as error:
        raise OmniError(f"{path}: {error.strerror or error}") from None
    except (ValueError, TypeError, EOFError, zipfile.BadZipFile):
        raise OmniError(f"{path}: not an .npz archive of arrays") from None
