"""`synth`: seeded weights in the official layout, to measure a host before downloading the real ones."""

from __future__ import annotations

import argparse
from pathlib import Path

from omni_pipeline.commands.options import whole_number
from omni_pipeline.conformance.seeded import SIZES, bundle_files
from omni_pipeline.errors import OmniError
from omni_pipeline.minicpm.bundle import LLM_FILE, WEIGHTS_KEY
from omni_pipeline.weights.gguf_file import GgufFile
from omni_pipeline.weights.hub import require_space


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR")
    sizes = "full: the real dimensions, 20 GB (default); bench: 2 of the LLM's 36 layers, 7 GB; tiny: 0.1 GB"
    parser.add_argument("--size", choices=SIZES, default="full", help=sizes)
    parser.add_argument("--seed", type=whole_number, default=1, metavar="N")


def run(args: argparse.Namespace) -> int:
    files = {args.folder / name: file for name, file in bundle_files(SIZES[args.size], args.seed)}
    for path in files:
        if path.exists() and WEIGHTS_KEY not in GgufFile(path).meta:
            raise OmniError(f"{path} was not written by synth, and would be overwritten: choose an empty folder")
    sizes = {path: sum(tensor.nbytes for tensor in file.tensors.values()) for path, file in files.items()}
    require_space(args.folder, sum(size for path, size in sizes.items() if not path.exists()))
    for path, file in files.items():
        file.meta.add_string(WEIGHTS_KEY, "seeded")
        file.write(path, args.seed)
        print(f"{sizes[path] / 1e6:9,.0f} MB  {path}", flush=True)
    print(f"These weights are seeded, so their speech is noise. Run them with -m {args.folder / LLM_FILE}")
    return 0
