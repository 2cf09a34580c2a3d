"""`download`: the official release, in the layout that `-m` expects."""

from __future__ import annotations

import argparse
import os
from pathlib import Path

from omni_pipeline.errors import OmniError
from omni_pipeline.lite.models import find_models
from omni_pipeline.minicpm.bundle import FILES, LLM_FILE, TOKENIZER_CONFIG
from omni_pipeline.weights.hub import fetch, look_up, require_space

RELEASE = "openbmb/MiniCPM-o-4_5-gguf"
PYTORCH_RELEASE = "openbmb/MiniCPM-o-4_5"  # holds the forbidden-token list, which no GGUF file does


def arguments(parser: argparse.ArgumentParser) -> None:
    folder = Path("models/MiniCPM-o-4_5-gguf")
    parser.add_argument("folder", type=Path, nargs="?", default=folder, metavar="DIR", help=f"default: {folder}")
    parser.add_argument("--quant", default="F16", metavar="TYPE", help="the LLM's type: F16 (default), Q8_0, Q4_K_M...")
    parser.add_argument("--repo", default=RELEASE, metavar="OWNER/NAME", help=f"default: {RELEASE}")
    parser.add_argument("--files", nargs="+", metavar="NAME", help="only these files of the repository")
    parser.add_argument("--lite", action="store_true", help="the lite engine's models instead, to Hugging Face's cache")


def run(args: argparse.Namespace) -> int:
    if args.lite:
        print(f"done: lite's models are in {os.path.commonpath(list(find_models().values()))}")
        return 0
    llm = LLM_FILE.replace("F16", args.quant.upper())
    names = args.files or [*FILES.values(), llm]
    wanted = [(args.repo, name) for name in names]
    if not args.files:
        wanted.append((PYTORCH_RELEASE, TOKENIZER_CONFIG))
    for name in names:
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise OmniError(f"{name} is not a path within a repository")
    missing = {}
    for remote in [look_up(*each) for each in wanted]:
        path = args.folder / remote.name
        if remote.matches(path):
            print(f"have      {path}", flush=True)
        else:
            partial = remote.partial(path)
            missing[path] = remote, partial.stat().st_size if partial.exists() else 0
    require_space(args.folder, sum(remote.size - done for remote, done in missing.values()))
    for path, (remote, done) in missing.items():
        print(f"{'resuming' if done else 'fetching'}  {path} ({(remote.size - done) / 1e6:,.1f} MB)", flush=True)
        fetch(remote, path)
    print("done" if args.files else f"done: run it with -m {args.folder / llm}")
    return 0
