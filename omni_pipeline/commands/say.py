"""`say`: read a text aloud, into a WAV file."""

from __future__ import annotations

import argparse
import os
import sys
import time
from pathlib import Path

from omni_pipeline import Chat, OmniError, Options, Speech, open_engine
from omni_pipeline.commands.download import add_source
from omni_pipeline.commands.options import add_settings, read_settings
from omni_pipeline.commands.view import notice, progress
from omni_pipeline.engine.chat import check_reading
from omni_pipeline.files import replacing
from omni_pipeline.media.recording import read_voice
from omni_pipeline.media.wav import WavWriter
from omni_pipeline.recipes import find_model, require_minicpm
from omni_pipeline.recipes.lite import Lite, ignored_settings
from omni_pipeline.recipes.text import TextModel
from omni_pipeline.voices.models import download_models, find_models


def arguments(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group()
    source.add_argument("text", nargs="?", metavar="TEXT", help="default: standard input")
    source.add_argument("-f", "--file", type=Path, metavar="FILE", help="a text file in UTF-8")
    parser.add_argument("-o", "--output", type=Path, default=Path("speech.wav"), help="default: speech.wav")
    parser.add_argument("--force", action="store_true", help="replace the output if it exists")
    parser.add_argument("--language", choices=("en", "zh"), help="default: zh if the text has a Chinese character")
    cloned = "speak like this clip of 1 to 15 s, or like the accuracy harness's prompt bundle in this folder"
    parser.add_argument("--clone", type=Path, metavar="CLIP|DIR", help=cloned)
    add_source(parser)
    add_settings(parser)


def run(args: argparse.Namespace) -> int:
    settings = read_settings(args)
    model = require_minicpm(settings, "--clone") if args.clone else find_model(settings)
    if isinstance(model, TextModel):
        raise model.not_minicpm()
    if not settings.speech:
        raise OmniError("say needs speech, which these settings turn off")
    text = check_reading(_read_text(args), args.language).text
    _check_output(args.output, args.force)
    if isinstance(model, Lite) and (ignored := ignored_settings(model.settings)):
        notice(f"the lite engine has no use for {', '.join(ignored)}; -m runs MiniCPM-o")
    reference = None
    if args.clone and not args.clone.is_dir():
        clip = read_voice(args.clone)
        reference = None if settings.ref_audio else clip
        if not find_models(require_minicpm(settings, "--clone").bundle, settings.voice_models):
            download_models(args.source)
    with open_engine(settings.changed({"vision": False}), progress) as engine:
        options = Options(reference=reference, voice=engine.make_voice(args.clone) if args.clone else None)
        rate = engine.describe()["output_rate"]
        began = time.perf_counter()
        with engine.chat(options=options) as chat, replacing(args.output) as partial:
            chat.say(text, language=args.language)
            seconds = _record(chat, partial, rate) / rate
            _check_output(args.output, args.force)  # another command may have been quicker
        print(f"{seconds:.1f} s of speech in {args.output}, made in {time.perf_counter() - began:.1f} s")
    return 0


def _read_text(args: argparse.Namespace) -> str:
    if args.text not in (None, "-"):
        return str(args.text)
    if not args.file and sys.stdin.isatty():
        raise OmniError("give the text as an argument, with -f FILE, or on standard input")
    data: bytes = args.file.read_bytes() if args.file else sys.stdin.buffer.read()
    try:
        return data.decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError:
        raise OmniError(f"{args.file or 'standard input'}: not text in UTF-8; save it in that encoding") from None


def _check_output(output: Path, force: bool) -> None:
    if output.exists() and not output.is_file():
        raise OmniError(f"{output} is not a regular file; name another with -o")
    if output.exists() and not force:
        raise OmniError(f"{output} exists; name another file with -o, or pass --force")
    if not os.access(output.parent, os.W_OK):
        raise OmniError(f"cannot write {output}: its folder is missing or read-only")


def _record(chat: Chat, path: Path, rate: int) -> int:
    """Return the number of samples."""
    chat.end()
    with path.open("w+b", buffering=0) as file:
        wav = WavWriter(file, rate)
        for event in chat.events():
            if isinstance(event, Speech):
                wav.append(event.samples)
    return wav.length
