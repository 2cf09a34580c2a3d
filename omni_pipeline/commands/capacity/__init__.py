"""`capacity`: the most conversations that this host answers in real time."""

from __future__ import annotations

import argparse
import itertools
import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path

import numpy as np

from omni_pipeline import Engine, Frame, Recording, Settings, open_engine
from omni_pipeline.backends import backend_of
from omni_pipeline.commands.capacity.plot import plot
from omni_pipeline.commands.capacity.trial import LATE_MS, Outcome, hold_conversations
from omni_pipeline.commands.duplex import SAMPLE
from omni_pipeline.commands.options import add_settings, read_settings, whole_number
from omni_pipeline.commands.view import clear_progress, print_engine, progress
from omni_pipeline.errors import OmniError
from omni_pipeline.events import INPUT_RATE
from omni_pipeline.files import replacing
from omni_pipeline.recipes import find_model
from omni_pipeline.recipes.memory import seats_that_fit
from omni_pipeline.recipes.text import TextModel
from omni_pipeline.settings.changes import changed

FORMAT_VERSION = 1
_QUESTION_PERIOD_S = 10
_PICTURE_SHAPE = (960, 540, 3)
_MOST_SEATS_ON_CPU, _MOST_SEATS_ON_A_CARD = 8, 64  # unless more are asked for
_BAR = 20  # characters for a delay at the limit


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--input", type=Path, metavar="FILE", help="each caller's sound (default: a question every 10 s)"
    )
    parser.add_argument("--pictures", action="store_true", help="each caller also sends a new picture every second")
    parser.add_argument("--seconds", type=whole_number, default=30, metavar="S", help="of each trial (default: 30)")
    parser.add_argument("--only", type=whole_number, nargs="+", metavar="N", help="try just these counts, to their end")
    parser.add_argument("--plot", type=Path, metavar="FILE.svg", help="draw the delays")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the figures")
    add_settings(parser, seats=True)


def run(args: argparse.Namespace) -> int:
    if 0 in (args.seconds, *(args.only or ())):
        raise OmniError("--seconds and --only take numbers from 1 up")
    if args.plot and args.json and args.plot.resolve() == args.json.resolve():
        raise OmniError("--plot and --json each need a file of their own")
    for path in filter(None, (args.plot, args.json)):
        if path.is_dir() or not os.access(path.parent, os.W_OK):
            raise OmniError(f"cannot write {path}: it is a folder, or its own is missing or read-only")
        if path.resolve() in [Path(each).resolve() for each in (args.input, args.config) if each]:
            raise OmniError(f"{path} is an input, and would be overwritten")
    sound = _one_round(args.input, args.seconds)
    with open_engine(_settings(args), progress) as engine:
        print_engine(engine.describe())
        outcomes = list(_trials(engine, sound, args))
    held = _held(outcomes)
    verdict = _verdict(outcomes, held, args)
    if not any(outcome.speech_s for outcome in outcomes):
        verdict += "; no speech was made, so the costly half of a conversation was not measured"
    if (weights := engine.describe()["facts"].get("weights", "as given")) != "as given":
        verdict += f" ({weights} weights)"
    print(verdict)
    if args.plot:
        _write(args.plot, plot(outcomes, verdict))
    if args.json:
        method = {"pictures": args.pictures, "seconds": args.seconds, "input": str(args.input or "built-in")}
        figures = {
            "conversations": None if args.only else held,
            "trials": [asdict(each) for each in outcomes],
            "engine": engine.describe(),
        }
        _write(args.json, json.dumps({"version": FORMAT_VERSION, **method, **figures}, indent=1))
    return 0


def _settings(args: argparse.Namespace) -> Settings:
    """With a seat for every count that may be tried."""
    settings = read_settings(args)
    model = find_model(settings)
    if isinstance(model, TextModel):
        raise model.not_minicpm()
    if args.pictures and "vpm" not in model.stages:
        raise OmniError("--pictures needs a model that sees: leave out --no-vision")
    settings = settings.changed({"vision": args.pictures})
    if "conversations" in settings.model_fields_set:
        if args.only and max(args.only) > settings.conversations:
            raise OmniError(f"--only {max(args.only)} is more than the {settings.conversations} of --conversations")
        return settings
    if args.only:
        return changed(settings, {"conversations": max(args.only)}, allowed=["conversations"])
    model = find_model(settings)
    model.check()
    if any(backend_of(settings, stage) == "omni" for stage in model.stages):
        return settings
    most = _MOST_SEATS_ON_CPU if model.placements["llm"].device == "cpu" else _MOST_SEATS_ON_A_CARD
    fit = seats_that_fit(model)
    return settings.changed({"conversations": _MOST_SEATS_ON_CPU if fit is None else min(max(fit, 1), most)})


def _one_round(path: Path | None, most_seconds: int) -> list[Frame]:
    """What each caller says over and over, in whole seconds."""
    sounds = [frame.sound for frame in itertools.islice(Recording(path or SAMPLE, pictures=False), most_seconds)]
    if path is None:
        sounds += [np.zeros(INPUT_RATE, np.float32)] * (_QUESTION_PERIOD_S - len(sounds))
    return [Frame(np.pad(sound, (0, INPUT_RATE - len(sound)))) for sound in sounds]


def _caller(sound: Sequence[Frame], number: int, count: int, args: argparse.Namespace) -> Iterator[Frame]:
    """Each is at another point of the round, so that their questions are spread over it."""
    offset = number * len(sound) // count
    # A recording may be as long as the trial, so waiting for its start would leave most callers silent.
    lead = sound[len(sound) - offset :] if args.input else [Frame(np.zeros(INPUT_RATE, np.float32))] * offset
    picture = np.random.default_rng(number).integers(0, 256, _PICTURE_SHAPE, np.uint8) if args.pictures else None
    for second, frame in enumerate(itertools.islice(itertools.chain(lead, itertools.cycle(sound)), args.seconds)):
        yield frame if picture is None else Frame(frame.sound, (np.roll(picture, second, axis=0),))


def _trials(engine: Engine, sound: Sequence[Frame], args: argparse.Namespace) -> Iterator[Outcome]:
    print(f"{'at once':>7}{'late s':>11}{'speech s':>10}{'gaps':>6}{'99% within':>12}  {'1 s |':>{_BAR + 1}}")
    for count in args.only or range(1, engine.settings.conversations + 1):
        callers = [_caller(sound, number, count, args) for number in range(count)]
        outcome = hold_conversations(engine, callers, args.seconds, progress, stop_early=not args.only)
        late = f"{outcome.late_seconds}/{outcome.seconds}"
        bar = "#" * min(round(_BAR * outcome.p99_delay_ms / LATE_MS), _BAR + 10)
        figures = f"{count:7}{late:>11}{outcome.speech_s:10.1f}{outcome.gaps:6}{outcome.p99_delay_ms:9.0f} ms"
        clear_progress()
        print(f"{figures}  {bar:{_BAR + 11}}{'ok' if outcome.passed else 'LATE'}", flush=True)
        yield outcome
        if not (outcome.passed or args.only):
            return


def _held(outcomes: Sequence[Outcome]) -> int:
    """The largest count that passed, with every smaller one."""
    passed = {each.conversations for each in outcomes if each.passed}
    return next(count for count in itertools.count() if count + 1 not in passed)


def _verdict(outcomes: Sequence[Outcome], held: int, args: argparse.Namespace) -> str:
    kind = "with pictures" if args.pictures else "with sound only"
    if args.only:
        return f"{sum(each.passed for each in outcomes)} of {len(outcomes)} counts kept up, {kind}"
    if not held:
        return f"this host cannot hold one conversation in real time, {kind}"
    conversations = f"{held} real-time conversation{'s' if held > 1 else ''} {kind}"
    if outcomes[-1].passed:
        return f"this host holds at least {conversations}: every seat kept up, and --conversations adds more"
    return f"this host holds {conversations}"


def _write(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")
