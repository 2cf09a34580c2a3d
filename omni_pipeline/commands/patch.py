"""`patch`: the ggml-cann patches, for llama-cpp-python's source or a llama.cpp-omni tree."""

from __future__ import annotations

import argparse
from pathlib import Path

from omni_pipeline.devices.ascend.install import build_llama
from omni_pipeline.devices.ascend.patches import patch_tree
from omni_pipeline.errors import OmniError


def arguments(parser: argparse.ArgumentParser) -> None:
    trees = "an unpacked llama-cpp-python, or a llama.cpp-omni tree"
    parser.add_argument("tree", nargs="?", type=Path, metavar="DIR", help=trees)
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--check", action="store_true", help="change nothing; exit with 1 if a patch would not fit")
    install = "also build and install llama-cpp-python with CANN; without DIR its source is downloaded"
    mode.add_argument("--install", action="store_true", help=install)
    mode.add_argument("--wheel", type=Path, metavar="FOLDER", help="as --install, but only leave the wheel in FOLDER")
    parser.add_argument("--soc", metavar="NAME", help="the chip to build for, as Ascend910B3 (default: ask npu-smi)")


def run(args: argparse.Namespace) -> int:
    if args.install:
        build_llama(args.tree, args.soc)
        print("llama-cpp-python is installed with CANN and the patches")
        return 0
    if args.wheel:
        build_llama(args.tree, args.soc, args.wheel)
        print(f"llama-cpp-python's wheel, with CANN and the patches, is in {args.wheel}")
        return 0
    if args.soc:
        raise OmniError("--soc goes with --install or --wheel")
    if args.tree is None:
        raise OmniError("patch needs a source tree, or --install")
    states = patch_tree(args.tree, write=not args.check)
    for name, state in states.items():
        print(f"{'applied' if state == 'missing' and not args.check else state:12}{name}")
    count = list(states.values()).count("missing")
    if not count:
        print("nothing to do")
    elif args.check:
        print(f"{count} missing, and all would fit")
    else:
        print(f"{count} applied; build the tree again")
    return 0
