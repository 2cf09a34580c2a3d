"""`voice`: a prompt cache from a clip, for `--voice`."""

from __future__ import annotations

import argparse
import os
from pathlib import Path

from omni_pipeline.backends.placing import place
from omni_pipeline.commands.download import add_source
from omni_pipeline.commands.options import add_settings, read_settings
from omni_pipeline.errors import OmniError
from omni_pipeline.events import INPUT_RATE
from omni_pipeline.files import replacing
from omni_pipeline.media.recording import read_voice
from omni_pipeline.media.source import Source
from omni_pipeline.minicpm.token2wav import OUTPUT_RATE
from omni_pipeline.recipes import require_minicpm
from omni_pipeline.settings.loading import Choice
from omni_pipeline.voices.making import LONGEST_CLIP_S, SHORTEST_CLIP_S, clip_problem, make_voice
from omni_pipeline.voices.models import download_models, find_models


def arguments(parser: argparse.ArgumentParser) -> None:
    speech = f"{SHORTEST_CLIP_S} to {LONGEST_CLIP_S} s of one speaker, in any audio format"
    parser.add_argument("clip", type=Path, metavar="CLIP", help=speech)
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="default: CLIP's name with .voice.gguf, here")
    parser.add_argument("--ode-steps", metavar="N", help="the one step count that it will serve (default: the model's)")
    parser.add_argument("--force", action="store_true", help="replace FILE if it exists")
    add_source(parser)
    add_settings(parser, conversation=False)


def run(args: argparse.Namespace) -> int:
    if args.ode_steps is not None:
        args.choices = [*args.choices, Choice("ode_steps", args.ode_steps, "--ode-steps")]
    settings = read_settings(args)
    output = args.output or Path(f"{args.clip.stem}.voice.gguf")
    bundle = require_minicpm(settings, "making a voice").bundle
    if output.is_dir():
        raise OmniError(f"{output} exists; name another file with -o")
    _refuse_to_replace(output, args.force)
    if not os.access(output.parent, os.W_OK):
        raise OmniError(f"cannot write {output}: its folder is missing or read-only")
    source = Source(args.clip)
    clip = read_voice(source), read_voice(source, OUTPUT_RATE)
    if problem := clip_problem(clip[0]):
        raise OmniError(f"{args.clip}: {problem}")
    bundle.check_flow()
    steps = settings.ode_steps or bundle.ode_steps
    threads = place(settings, ["flow"])["flow"].threads
    models = find_models(bundle, settings.voice_models) or download_models(args.source)
    with replacing(output) as partial:
        make_voice(partial, bundle, models, clip, steps, threads)
        _refuse_to_replace(output, args.force)  # another command may have been quicker
    facts = f"{len(clip[0]) / INPUT_RATE:.1f} s, {steps} ODE steps, {output.stat().st_size / 1e6:.0f} MB"
    print(f"done ({facts}): speak with it by --voice {output} --ref-audio {args.clip}")
    return 0


def _refuse_to_replace(output: Path, force: bool) -> None:
    if output.exists() and not force:
        raise OmniError(f"{output} exists; name another file with -o, or pass --force")
