"""`download`: the official release and all else that a conversation needs, in the layout that `-m` expects."""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path

from omni_pipeline.errors import OmniError
from omni_pipeline.lite.models import find_models
from omni_pipeline.minicpm.bundle import FILES, LLM_FILE, REFERENCE_VOICE, TOKENIZER_CONFIG
from omni_pipeline.text import one_line
from omni_pipeline.voices.models import MODELS, MODELS_FOLDER
from omni_pipeline.weights.hub import RemoteFile, fetch, require_space
from omni_pipeline.weights.sources import DEFAULT_SOURCE, PYTORCH_RELEASE, RELEASE, SOURCES, look_up

# The files of the makers' PyTorch release, and what a conversation is like without each.
_OPTIONAL = {
    TOKENIZER_CONFIG: "the forbidden tokens are found by rule",
    REFERENCE_VOICE: "the prompt has no voice unless --ref-audio gives one",
    **{f"{MODELS_FOLDER}/{name}": "no clip can be made into a voice" for name in MODELS},
}


def arguments(parser: argparse.ArgumentParser) -> None:
    folder = Path("models/MiniCPM-o-4_5-gguf")
    parser.add_argument("folder", type=Path, nargs="?", default=folder, metavar="DIR", help=f"default: {folder}")
    add_source(parser)
    parser.add_argument("--quant", default="F16", metavar="TYPE", help="the LLM's type: F16 (default), Q8_0, Q4_K_M...")
    parser.add_argument("--repo", default=RELEASE, metavar="OWNER/NAME", help=f"default: {RELEASE}")
    parser.add_argument("--files", nargs="+", metavar="NAME", help="only these files of the repository")
    parser.add_argument("--lite", action="store_true", help="the lite engine's models instead, to Hugging Face's cache")


def add_source(parser: argparse.ArgumentParser) -> None:
    text = f"the hub to download from (default: {DEFAULT_SOURCE})"
    parser.add_argument("--source", choices=SOURCES, default=DEFAULT_SOURCE, help=text)


def run(args: argparse.Namespace) -> int:
    if args.lite:
        if args.source != DEFAULT_SOURCE:
            raise OmniError(f"--lite does not take --source {args.source}: set HF_ENDPOINT to a mirror of Hugging Face")
        print(f"done: lite's models are in {os.path.commonpath(list(find_models().values()))}")
        return 0
    llm = LLM_FILE.replace("F16", args.quant.upper())
    names = args.files or [*FILES.values(), llm]
    for name in names:
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise OmniError(f"{name} is not a path within a repository")
    _bring([look_up(args.source, args.repo, name) for name in names], args.folder)
    if args.files:
        print("done")
        return 0
    lacking = [name for name in _OPTIONAL if not _bring_optional(args.source, name, args.folder)]
    done = f"done, but for {len(lacking)} optional file(s) that another try fetches" if lacking else "done"
    print(f"{done}: run it with -m {args.folder / llm}")
    return 0


def _bring(remotes: list[RemoteFile], folder: Path) -> None:
    missing = {}
    for remote in remotes:
        path = folder / remote.name
        if remote.matches(path):
            print(f"have      {path}", flush=True)
        else:
            missing[path] = remote, remote.received(path)
    require_space(folder, sum(remote.size - done for remote, done in missing.values()))
    for path, (remote, done) in missing.items():
        print(f"{'resuming' if done else 'fetching'}  {path} ({(remote.size - done) / 1e6:,.1f} MB)", flush=True)
        fetch(remote, path)


def _bring_optional(source: str, name: str, folder: Path) -> bool:
    """Whether the file is there afterwards."""
    try:
        _bring([look_up(source, PYTORCH_RELEASE, name)], folder)
    except OmniError as error:
        outcome = "The copy that is here stays" if (folder / name).exists() else f"Without it, {_OPTIONAL[name]}"
        print(one_line(f"warning: {error}. {outcome}"), file=sys.stderr, flush=True)
    return (folder / name).exists()
