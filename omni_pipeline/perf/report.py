"""A run as the analyser sees it, whichever program wrote it down. Times are milliseconds."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

Record = dict[str, Any]
LARGEST = 1e15  # of any figure: it keeps sums and squares finite, and rules out NaN


class FrameRecord(NamedTuple):
    number: int
    push: float | None
    done: float | None
    total: float | None  # push to decision; None for a frame that failed
    decode: float | None
    speak: bool  # as upstream has it: true on idle frames too
    idle: bool
    turn: int | None
    text: str | None

    @property
    def talks(self) -> bool:
        return self.speak and not self.idle


class Chunk(NamedTuple):
    complete: float
    seconds: float
    final: bool
    turn: int | None
    source: int | None  # the frame that caused it
    rms: float | None


class Interruption(NamedTuple):
    time: float
    turn: int | None
    heard_s: float | None  # of that turn; None from an engine that keeps no track of playback


class SpanRecord(NamedTuple):
    stage: str
    kind: str
    frame: int
    start: float
    end: float
    label: str


class JudgeLog(NamedTuple):
    """What the judge wrote down of one input, beside its copy of the stage timings."""

    chunks: list[Record]  # the frames that it sent
    wavs: list[Record]  # the files that it found
    dropped: int  # frames that it never sent, as the server was too slow
    interval_ms: float | None


@dataclass
class Report:
    path: Path
    timing_only: bool = False  # a stage_timing.jsonl, which has no frames, chunks or clock
    meta: Record = field(default_factory=dict)
    own: Record = field(default_factory=dict)  # the `omni_pipeline` section; empty in llama.cpp-omni's reports
    frames: list[FrameRecord] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)
    timing: list[Record] = field(default_factory=list)
    unreadable_lines: int = 0  # of the stage timings
    spans: list[SpanRecord] = field(default_factory=list)
    interruptions: list[Interruption] = field(default_factory=list)
    judge_log: JudgeLog | None = None

    @property
    def engine(self) -> str | None:
        return None if self.timing_only else str(self.own.get("engine", "llama.cpp-omni"))

    @property
    def lite(self) -> bool:
        return self.engine == "lite"

    @property
    def frame_ms(self) -> float:
        """The input that one frame holds."""
        return float(self.own.get("frame_samples") or 16_000) / 16

    @property
    def interval_ms(self) -> float | None:
        """From one frame's push to the next, where the run's files say."""
        return self.judge_log.interval_ms if self.judge_log else self.meta.get("stream_interval_ms")

    @property
    def unpaced(self) -> bool:
        return self.interval_ms == 0

    @property
    def skips_spare_code(self) -> bool:
        """Whether it is a run of `duplex` that left out a draw which the server makes for the judge."""
        return bool(self.own) and not (self.part("settings").get("sampling") or {}).get("spare_code")

    @property
    def speech_on(self) -> bool:
        return bool(self.meta.get("use_tts", True))

    @property
    def speech_s(self) -> float:
        """The speech that was made, whether or not it was heard."""
        return sum(chunk.seconds for chunk in self.chunks)

    @property
    def seeded(self) -> bool:
        return self.part("facts").get("weights") == "seeded"

    @property
    def traits(self) -> Record:
        """The facts that say which work the engine did."""
        facts = self.part("facts")
        return {name: facts[name] for name in ("backend", "weights", "llm size") if name in facts}

    def part(self, name: str) -> Record:
        """A table of the `omni_pipeline` section, such as `settings`."""
        return self.own.get(name) or {}
