"""`duplex`: one conversation from a file or a microphone, with its speech, transcript and reports."""

from __future__ import annotations

import argparse
import itertools
import math
import signal
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np

from omni_pipeline import Conversation, Engine, OmniError, open_engine
from omni_pipeline.commands import exit_now
from omni_pipeline.commands.options import add_settings, read_settings, whole_number
from omni_pipeline.commands.view import View, dropped, notice, print_engine, progress
from omni_pipeline.devices.peaks import watch_devices
from omni_pipeline.events import INPUT_RATE, Frame
from omni_pipeline.media.microphone import Microphone
from omni_pipeline.media.pictures import read_picture
from omni_pipeline.media.recording import NumberedFrames, Recording
from omni_pipeline.perf.reading import REPORT_NAME
from omni_pipeline.perf.summary import summary_lines
from omni_pipeline.recipes import find_model
from omni_pipeline.recipes.lite import Lite, ignored_settings
from omni_pipeline.recipes.model import Model
from omni_pipeline.recipes.text import TextModel
from omni_pipeline.recorder.destination import Destination
from omni_pipeline.recorder.recorder import Recorder
from omni_pipeline.runtime.timeline import Span
from omni_pipeline.text import one_line

Input = Recording | NumberedFrames | Microphone
SAMPLE = Path(__file__).parents[1] / "assets" / "question.wav"


def arguments(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group()
    media = "audio or video; - is standard input (default: the built-in question)"
    source.add_argument("--input", type=Path, metavar="FILE", help=media)
    source.add_argument("--test", nargs=2, metavar=("PREFIX", "N"), help="N frames: PREFIX0000.wav and .jpg, and on")
    source.add_argument("--mic", action="store_true", help="talk live, until Ctrl-C")
    parser.add_argument("--image", type=Path, metavar="FILE", help="a still, shown during every second of the input")
    parser.add_argument("--tail", type=whole_number, default=0, metavar="S", help="seconds of silence after the input")
    pace = "time between seconds of input (default: 1000; 0: unpaced)"
    parser.add_argument("--stream-interval", type=whole_number, default=1000, metavar="MS", help=pace)
    parser.add_argument("-o", "--output", type=Path, default=Path("output"), metavar="DIR", help="default: output")
    parser.add_argument("--out-json", type=Path, metavar="FILE", help=f"default: DIR/{REPORT_NAME}")
    add_settings(parser)


def run(args: argparse.Namespace) -> int:
    settings = read_settings(args)
    model = find_model(settings)
    if isinstance(model, TextModel):
        raise model.not_minicpm()
    source = _open_source(args, pictures="vpm" in model.stages)
    model.check()  # every file, though the VPM is not loaded for an input without pictures
    inputs = [path for path in (args.input, args.image, settings.ref_audio) if path]
    destination = Destination(args.output, args.out_json or args.output / REPORT_NAME, inputs)
    for text in _notices(model, source):
        notice(text)
    with destination.reserved():
        with open_engine(settings.changed({"vision": settings.vision and source.has_pictures}), progress) as engine:
            print_engine(engine.describe())
            signals = _converse(engine, source, destination, args)
            if signals and not args.mic:
                _summarise(destination)
                exit_now(128 + signals[0])
        _summarise(destination)  # it reads the whole report, so the models' memory is freed first
    return 0


def _summarise(destination: Destination) -> None:
    moved = [f"earlier files moved to {folder}" for folder in destination.earlier]
    for line in [*summary_lines(destination.report), *moved, f"files in {destination.folder}"]:
        print(one_line(line))


def _open_source(args: argparse.Namespace, pictures: bool) -> Input:
    if args.image and args.test:
        raise OmniError("--image goes with --input or --mic, not with --test")
    if args.mic:
        if args.stream_interval != 1000 or args.tail:
            raise OmniError("--mic runs in real time, so it takes neither --stream-interval nor --tail")
        return Microphone(read_picture(args.image) if args.image else None)
    if not args.test:
        return Recording(args.input or SAMPLE, args.image, pictures=pictures)
    prefix, count = args.test
    if not count.isdecimal() or not int(count):
        raise OmniError(f"--test: N should be 1 or more, not {count!r}")
    return NumberedFrames(prefix, int(count), pictures=pictures)


def _notices(model: Model, source: Input) -> Iterator[str]:
    yield from source.notices
    if isinstance(model, Lite) and (ignored := ignored_settings(model.settings)):
        yield f"the lite engine has no use for {', '.join(ignored)}; -m runs MiniCPM-o"
    if source.has_pictures and "vpm" not in model.stages:
        yield "vision is off, so the input's pictures are not used"


def _converse(engine: Engine, source: Input, destination: Destination, args: argparse.Namespace) -> list[int]:
    """Return the signals that ended the conversation early. The files are written however it ends."""
    spans: deque[Span] = deque()
    outcome: dict[str, object] = {"status": "interrupted", "input": _describe_input(source, args)}
    is_stream = source.expected_seconds is None
    notices_shown = len(source.notices)
    with engine.start(spans.append) as conversation, _stop_on_signal(conversation) as signals:
        recorder = Recorder(engine, destination, args.stream_interval, spans)
        view = View(engine.describe(), recorder.ledger, conversation.queue_fill, profile=engine.settings.t2w_profile)
        try:
            with ExitStack() as stack:
                devices = (stage["device"] for stage in engine.describe()["stages"].values())
                outcome["device_peaks"] = stack.enter_context(watch_devices(devices))
                _feed(engine, conversation, source, args, stack)
                stack.enter_context(view.showing())
                for event in conversation.events():
                    if isinstance(source, Microphone):
                        source.play(event)
                    view.event(event, recorder.record(event))
            outcome["status"] = "interrupted" if signals and not args.mic else "complete"
        except (OmniError, OSError) as error:
            outcome |= {"status": "failed", "error": str(error)}
            raise
        finally:
            conversation.close()
            if isinstance(source, Microphone):
                outcome["microphone_overflows"] = source.overflows
            elif source.expected_seconds is not None:  # exact only now, and a pipe that has not ended has none
                samples = round((source.expected_seconds + args.tail) * INPUT_RATE)
                outcome["frames_expected"] = math.ceil(samples / engine.describe()["frame_samples"])
                if is_stream:
                    outcome["input"] = _describe_input(source, args)
            recorder.close(outcome)
    for text in source.notices[notices_shown:]:
        notice(text)
    if recorder.ledger.frames_dropped or recorder.ledger.pictures_dropped:
        notice(dropped(recorder.ledger))
    if isinstance(source, Microphone) and source.overflows:
        notice(f"the microphone lost sound {source.overflows} times, because this host was too busy")
    return signals


def _describe_input(source: Input, args: argparse.Namespace) -> dict[str, object]:
    if isinstance(source, Microphone):
        return {"name": "microphone", "digest": None}
    name = args.test[0] if args.test else args.input or "built-in"
    return {"name": str(name), "digest": None if source.expected_seconds is None else source.digest()}


def _feed(
    engine: Engine, conversation: Conversation, source: Input, args: argparse.Namespace, stack: ExitStack
) -> None:
    if isinstance(source, Microphone):
        conversation.play(stack.enter_context(source), interval_ms=None)
        print("Talk now; Ctrl-C ends the conversation.", flush=True)
        return
    silence = itertools.repeat(Frame(np.zeros(INPUT_RATE, np.float32)), args.tail)
    # For MiniCPM-o, perf-duplex's input is a fixed workload: it gets no extra frames to finish a reply.
    fixed = args.test and engine.settings.model
    conversation.play(itertools.chain(source, silence), args.stream_interval, finish_reply=not fixed)


@contextmanager
def _stop_on_signal(conversation: Conversation) -> Iterator[list[int]]:
    """End the events instead of raising, so that no file is left in the middle of a write."""
    received: list[int] = []

    def stop(number: int, _: object) -> None:
        received.append(number)
        # The handler may have cut into code that holds a queue's lock, so it takes none itself.
        threading.Thread(target=conversation.close, daemon=True).start()

    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it
        numbers.append(signal.SIGHUP)
    previous = {number: signal.signal(number, stop) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
