"""`evaluate harness` writes three scripts under the names of the harness's programs. Each runs `evaluate stand-in`."""

from __future__ import annotations

import argparse
import json
import os
import shlex
import sys
from pathlib import Path

from omni_pipeline import OmniError, Settings
from omni_pipeline.commands.evaluate.loading import open_for_cloning, open_for_questions, with_defaults
from omni_pipeline.commands.evaluate.showing import show_question_engine
from omni_pipeline.commands.options import add_settings, read_settings
from omni_pipeline.commands.view import print_engine
from omni_pipeline.evaluation.stand_ins import Reply, answer_requests, read_manifest, speak_manifest
from omni_pipeline.evaluation.suites import DAILY_OMNI, HARNESS_ODE_STEPS, SEED_TTS, VIDEO_MME, QuestionSuite
from omni_pipeline.files import replacing
from omni_pipeline.recipes import require_minicpm
from omni_pipeline.settings.loading import Choice, flatten, load_settings

PROGRAMS = {"llama-omni-eval-cli": VIDEO_MME, "llama-omni-eval-daily-cli": DAILY_OMNI, "llama-omni-tts-eval": SEED_TTS}
_HEADER = b"#!/bin/sh\n# A stand-in, written by `omni-pipeline evaluate harness`.\n"
_SETTING_FLAGS = {"-c": "context", "-ngl": "gpu_layers", "--seed": "seed"}
_QUESTION_FLAGS = {
    "--temp": "sampling.temperature",
    "--top-p": "sampling.top_p",
    "--top-k": "sampling.top_k",
    "--repeat-penalty": "sampling.repetition_penalty",
}


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="the harness's EVAL_BIN_DIR")
    add_settings(parser, seats=True)


def write_stand_ins(args: argparse.Namespace) -> int:
    if any(choice.name == "model" for choice in args.choices):
        raise OmniError("the harness names the model, by MODEL_DIR and MODEL_LLM in its settings: leave out -m")
    words = []
    for name, value in flatten(read_settings(args).model_dump(exclude_unset=True, exclude_none=True)):
        if name not in ("model", "version"):
            words += ["--set", f"{name}={value.absolute() if isinstance(value, Path) else value}"]
    if args.folder.is_file():
        raise OmniError(f"{args.folder} is a file: name a folder for the stand-ins")
    paths = [args.folder / name for name in PROGRAMS]
    for path in paths:
        if path.exists() and not path.read_bytes().startswith(_HEADER):
            raise OmniError(f"{path} exists and is no stand-in; name a folder of their own")
    args.folder.mkdir(parents=True, exist_ok=True)
    for path in paths:
        # -P keeps the harness's folder, in which they start, off the import path.
        command = [sys.executable, "-P", "-m", "omni_pipeline", "evaluate", "stand-in", *words, path.name]
        with replacing(path) as partial:
            partial.write_bytes(_HEADER + os.fsencode(f'exec {shlex.join(command)} "$@"\n'))
            partial.chmod(0o755)
    print(f"wrote {', '.join(PROGRAMS)}")
    print(f"in the harness's settings, put: EVAL_BIN_DIR={shlex.quote(str(args.folder.absolute()))}")
    return 0


def stand_in_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--set", action="append", default=[], metavar="NAME=VALUE", help="over the harness's flags")
    programs = parser.add_subparsers(dest="program", required=True, metavar="PROGRAM")
    for name, suite in PROGRAMS.items():
        program = programs.add_parser(name, help=f"the harness's program for {suite.name}", allow_abbrev=False)
        program.add_argument("-m", dest="model", type=Path, required=True)
        asks = isinstance(suite, QuestionSuite)
        for flag, setting in (_SETTING_FLAGS | _QUESTION_FLAGS if asks else _SETTING_FLAGS).items():
            program.add_argument(flag, dest=setting)
        if isinstance(suite, QuestionSuite):
            program.add_argument("--max-slice-nums", type=int, default=0, help="0: unsliced")
            program.add_argument("--n-predict", type=int, default=suite.max_tokens)
            continue
        program.add_argument("--manifest", type=Path, required=True)
        program.add_argument("--language", choices=("zh", "en"), default="zh")
        program.add_argument("--t2w-device", help="the flow's device, unless the stand-ins were written with one")
        program.add_argument("--tts", type=Path, help="must be the model folder's own TTS file")
        program.add_argument("--temperature", help="has no effect, as in the original, which always draws at 0.8")
        program.add_argument("--teacher-forcing", action="store_true", help="always on")


def run_stand_in(args: argparse.Namespace) -> int:
    return _ask(args) if isinstance(PROGRAMS[args.program], QuestionSuite) else _speak(args)


def _settings(args: argparse.Namespace) -> Settings:
    """The suite's defaults, then the harness's flags, then what the stand-ins were written with."""
    ours = [Choice(name, value, "the stand-in") for name, _, value in (each.partition("=") for each in args.set)]
    flags = _SETTING_FLAGS | _QUESTION_FLAGS
    if not any(choice.name == "device" for choice in ours):
        flags["--t2w-device"] = "stages.flow.device"
    given = vars(args) | {"stages.flow.device": getattr(args, "t2w_device", None)}
    theirs = [Choice(name, given[name], flag) for flag, name in flags.items() if given.get(name) is not None]
    settings = load_settings(choices=[*theirs, *ours, Choice("model", args.model, "-m")])
    return with_defaults(settings, PROGRAMS[args.program].settings)


def _ask(args: argparse.Namespace) -> int:
    # Only replies may reach standard output, and native libraries print there too.
    with os.fdopen(os.dup(sys.stdout.fileno()), "w") as channel:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())

        def send(reply: Reply) -> None:
            print(json.dumps(reply), file=channel, flush=True)

        try:
            settings = _settings(args).changed({"conversations": 1})  # the harness asks one question at a time
            require_minicpm(settings, "the harness")
            engine = open_for_questions(settings)
        except OmniError as error:
            send({"type": "fatal", "error": str(error)})
            raise
        with engine:
            show_question_engine(engine)
            defaults = {"n_predict": args.n_predict, "max_slice_nums": args.max_slice_nums}
            answer_requests(engine, sys.stdin.buffer, send, defaults)
    return 0


def _speak(args: argparse.Namespace) -> int:
    """As the original, it succeeds even if sentences fail: the harness counts the files."""
    settings = with_defaults(_settings(args), {"ode_steps": HARNESS_ODE_STEPS})
    own_tts = require_minicpm(settings, "the harness").bundle["tts"].path
    if args.tts and not args.tts.samefile(own_tts):
        raise OmniError(f"--tts is {args.tts}, but only the model folder's own TTS can be used: {own_tts}")
    lines = read_manifest(args.manifest)
    wanted = [line for line in lines if not line.output.exists()]
    failed = 0
    if wanted:
        with open_for_cloning(settings) as engine:
            print_engine(engine.describe())
            failed = speak_manifest(engine, wanted, args.language)
    print(f"{len(wanted) - failed} spoken, {failed} failed, {len(lines) - len(wanted)} already there")
    return 0
