"""What `duplex` shows while it runs: a live panel on a terminal, and plain lines in a pipe."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from omni_pipeline.engine.overload import overload_notice
from omni_pipeline.events import INPUT_RATE, Decision, Dropped, Heard, Speech
from omni_pipeline.perf.report import Record
from omni_pipeline.recorder.ledger import Ledger
from omni_pipeline.runtime.placement import format_cpus
from omni_pipeline.runtime.stage import Event, Interrupted
from omni_pipeline.text import one_line

_BAR = 4  # characters of a queue's gauge
_STYLES = {"listen": "bold black on cyan", "speak": "bold black on green", "idle": "bold black on yellow"}


def notice(text: str) -> None:
    print(f"warning: {one_line(text)}", file=sys.stderr)


def progress(text: str) -> None:
    if sys.stderr.isatty():
        print(f"\x1b[K{text} ...", end="\r", file=sys.stderr)


def clear_progress() -> None:
    if sys.stderr.isatty():
        print("\x1b[K", end="", file=sys.stderr, flush=True)


def print_engine(engine: Record) -> None:
    facts = "; ".join(f"{name}: {value}" for name, value in engine["facts"].items())
    clear_progress()
    print(one_line(f"engine {engine['engine']}, ready in {engine['load_s']:.1f} s ({facts})"))
    if engine["facts"].get("reference voice") == "none":
        print("warning: the prompt has no reference voice; `omni-pipeline download` fetches one, or pass --ref-audio")
    for name, stage in engine["stages"].items():
        pinned = f", CPUs {format_cpus(stage['cpus'])}" if stage["cpus"] else ""
        print(f"  {name:8}{stage['device']}, threads {stage['threads']}{pinned}, queue {stage['queue']}", flush=True)


def dropped(ledger: Ledger) -> str:
    return f"dropped {ledger.frames_dropped} of {ledger.frames_pushed} frames, and {ledger.pictures_dropped} pictures"


class View:
    """Prints finished turns as lines. On a terminal, the open one and the gauges stand below them."""

    def __init__(self, engine: Record, ledger: Ledger, fill: Callable[[], dict[str, int]], *, profile: bool) -> None:
        self._engine = engine
        self._ledger = ledger
        self._fill = fill
        self._profile = profile
        self._console = Console(markup=False, emoji=False, highlight=False) if sys.stdout.isatty() else None
        self._latest = Decision(frame=0, state="listen")
        self._text = ""  # of the open turn
        self._seconds = 0.0  # of input, up to the latest decision
        self._told: set[str] = set()

    @contextmanager
    def showing(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(self._end_turn)
            if self._console:
                live = Live(console=self._console, get_renderable=self._panel, refresh_per_second=5, transient=True)
                stack.enter_context(live)
            yield

    def event(self, event: Event, record: Record | None) -> None:
        if isinstance(event, Decision):
            self._decision(event)
        elif isinstance(event, Heard):
            self._line(f"user: {event.text}")
        elif isinstance(event, Interrupted):
            self._end_turn()
            self._line("(interrupted)")
        elif isinstance(event, Dropped) and (text := overload_notice(event)) not in self._told:
            self._told.add(text)
            notice(text)
        elif isinstance(event, Speech) and record and self._profile:
            times = f"flow {record['flow_ms']:.1f} ms, vocoder {record['vocoder_ms']:.1f} ms"
            self._line(f"token2wav for frame {event.frame}: {times}, {record['duration_s']:.2f} s of speech")

    def _decision(self, event: Decision) -> None:
        if event.turn != self._latest.turn:
            self._end_turn()
        changed = event.state != self._latest.state or event.frame == 1
        self._latest = event
        self._seconds = event.frame * (self._engine["frame_samples"] / INPUT_RATE)
        self._text += event.text
        if self._console:
            return
        if self._engine["frame_samples"] >= INPUT_RATE:
            self._line(f"{event.state} {event.text.strip()}".rstrip())
        elif changed:  # frames shorter than a second are too many for a line each
            self._line(event.state)

    def _end_turn(self) -> None:
        if text := self._text.strip():
            self._line(f"assistant: {text}")
        self._text = ""

    def _line(self, text: str) -> None:
        line = f"{self._seconds:6.1f} s  {one_line(text)}"
        if self._console:
            self._console.print(line)
        else:
            print(line, flush=True)

    def _panel(self) -> Group:
        speech_ms = 1000 * self._ledger.samples_made / self._engine["output_rate"]
        rtf = f"{self._ledger.compute_ms / speech_ms:.2f}" if speech_ms else "-"
        state = self._latest.state
        status = Text.assemble((f" {state:6} ", _STYLES[state]), f" {self._seconds:.1f} s   compute RTF {rtf}")
        if self._told:
            status.append(f"   {dropped(self._ledger)}", "bold red")
        gauges = []
        for name, count in self._fill().items():
            filled = min(math.ceil(_BAR * count / self._engine["stages"][name]["queue"]), _BAR)
            gauges.append(f"{name} {'#' * filled:.<{_BAR}} {count}")
        return Group(Text(one_line(self._text)[-400:].strip(), "green"), status, Text("  ".join(gauges), "dim"))
