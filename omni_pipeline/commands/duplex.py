"""`duplex`: one conversation from a file, with its speech, transcript and reports."""

from __future__ import annotations

import argparse
import itertools
import math
import signal
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from omni_pipeline.commands import exit_now
from omni_pipeline.commands.options import add_settings, read_settings, whole_number
from omni_pipeline.commands.view import View
from omni_pipeline.conversation import Conversation
from omni_pipeline.engine import Engine, open_engine
from omni_pipeline.errors import OmniError
from omni_pipeline.events import INPUT_RATE, Frame
from omni_pipeline.media.recording import NumberedFrames, Recording
from omni_pipeline.minicpm.bundle import Bundle
from omni_pipeline.recorder import REPORT, Recorder, check_destination
from omni_pipeline.runtime.timeline import Span
from omni_pipeline.settings import Settings

Source = Recording | NumberedFrames
SAMPLE = Path(__file__).parents[1] / "assets" / "question.wav"


def arguments(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--input", type=Path, metavar="FILE", help="audio or video (default: the built-in question)")
    source.add_argument("--test", nargs=2, metavar=("PREFIX", "N"), help="N frames: PREFIX0000.wav and .jpg, and on")
    parser.add_argument("--image", type=Path, metavar="FILE", help="a still, shown during every second of --input")
    parser.add_argument("--tail", type=whole_number, default=0, metavar="S", help="seconds of silence after the input")
    pace = "time between seconds of input (default: 1000; 0: unpaced)"
    parser.add_argument("--stream-interval", type=whole_number, default=1000, metavar="MS", help=pace)
    parser.add_argument("-o", "--output", type=Path, default=Path("output"), metavar="DIR", help="default: output")
    parser.add_argument("--out-json", type=Path, metavar="FILE", help=f"default: DIR/{REPORT}")
    add_settings(parser)


def run(args: argparse.Namespace) -> int:
    settings = read_settings(args)
    source = _open_source(args, settings.vision)
    if settings.model:
        # Every file is checked, though the VPM is not loaded for an input without pictures.
        Bundle(settings.model).check(vision=settings.vision, speech=settings.speech, ode_steps=settings.ode_steps)
    report = args.out_json or args.output / REPORT
    check_destination(args.output, report, [path for path in (args.input, args.image, settings.ref_audio) if path])
    view = View(settings.t2w_profile)
    for notice in (*source.notices, *_notices(settings, source)):
        view.notice(notice)

    with open_engine(settings.changed({"vision": settings.vision and source.has_pictures}), view.progress) as engine:
        _converse(engine, source, args, report, view)
    return 0


def _open_source(args: argparse.Namespace, pictures: bool) -> Source:
    if not args.test:
        return Recording(args.input or SAMPLE, args.image, pictures=pictures)
    prefix, count = args.test
    if not count.isdecimal() or not int(count):
        raise OmniError(f"--test: N should be 1 or more, not {count!r}")
    if args.image:
        raise OmniError("--image goes with --input; --test takes its pictures from PREFIX")
    return NumberedFrames(prefix, int(count), pictures=pictures)


def _notices(settings: Settings, source: Source) -> Iterator[str]:
    if source.has_pictures and not settings.vision:
        yield "vision is off, so the input's pictures are not used"


def _converse(engine: Engine, source: Source, args: argparse.Namespace, report: Path, view: View) -> None:
    description = engine.describe()
    view.started(description)
    seconds = source.seconds + args.tail
    outcome: dict[str, object] = {
        "input": {"name": str(args.test[0] if args.test else args.input or "built-in"), "digest": source.digest()},
        "frames_expected": math.ceil(round(seconds * INPUT_RATE) / description["frame_samples"]),
        "status": "interrupted",
    }
    silence = itertools.repeat(Frame(np.zeros(INPUT_RATE, np.float32)), args.tail)
    spans: deque[Span] = deque()
    with engine.start(spans.append) as conversation, _stop_on_signal(conversation) as signals:
        recorder = Recorder(engine, args.output, report, args.stream_interval, spans)
        try:
            # perf-duplex's input is a fixed workload, so it gets no extra frames to finish a reply.
            conversation.play(itertools.chain(source, silence), args.stream_interval, finish_reply=not args.test)
            for event in conversation.events():
                view.event(event, recorder.record(event))
            outcome["status"] = "interrupted" if signals else "complete"
        except (OmniError, OSError) as error:
            outcome |= {"status": "failed", "error": str(error)}
            raise
        finally:
            conversation.close()
            recorder.close(outcome)
    view.finished(report, args.output)
    if signals:
        exit_now(signals[0])


@contextmanager
def _stop_on_signal(conversation: Conversation) -> Iterator[list[int]]:
    """End the events instead of raising, so that no file is left in the middle of a write."""
    received: list[int] = []

    def stop(number: int, _: object) -> None:
        received.append(number)
        # The handler may have cut into code that holds a queue's lock, so it takes none itself.
        threading.Thread(target=conversation.close, daemon=True).start()

    previous = {number: signal.signal(number, stop) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_IGN if received else handler)
