"""Each spoken turn as a listener gets it: the wait for its first sound, and the holes in it."""

from __future__ import annotations

from itertools import accumulate, groupby
from typing import NamedTuple

from omni_pipeline.perf.report import Chunk, FrameRecord, Report
from omni_pipeline.perf.upstream import audio_turns, partners

SILENCE_RMS = 1e-4  # -80 dB
_ROUNDING_MS = 1  # of the report's durations


class Gap(NamedTuple):
    start: float
    ms: float


class SpokenTurn(NamedTuple):
    frames: list[FrameRecord]  # empty if no frame can be tied to the speech
    chunks: list[Chunk]  # empty if it never became speech
    first_audio_ms: float | None
    gaps: list[Gap]
    cut_at_s: float | None = None  # how much of it had been played when the user cut in

    @property
    def text(self) -> str:
        return "".join(frame.text or "" for frame in self.frames)

    @property
    def seconds(self) -> float:
        return sum(chunk.seconds for chunk in self.chunks)

    @property
    def heard_s(self) -> float:
        return self.seconds if self.cut_at_s is None else min(self.cut_at_s, self.seconds)

    @property
    def buffer_ms(self) -> float:
        """The delay at the turn's start that avoids every gap: their sum, since each delays the rest."""
        return sum(gap.ms for gap in self.gaps)


def spoken_turns(report: Report) -> list[SpokenTurn]:
    """A run's turns, in order. Unlike upstream's, they end at an idle frame or a new turn number."""
    runs = groupby(report.frames, lambda frame: (frame.talks, frame.turn))
    spoken = [list(run) for (talks, _), run in runs if talks]
    heard = audio_turns(report.chunks)
    if report.own:  # our frames and chunks share their turn numbers
        numbered: dict[int | None, list[FrameRecord]] = {}
        for frames in spoken:
            numbered.setdefault(frames[0].turn, []).extend(frames)
        matched = [numbered.pop(chunks[0].turn, []) for chunks in heard]
        unmatched = list(numbered.values())
    else:
        matched = partners(report, [frames for frames in spoken if frames[0].push is not None], heard)
        claimed = set(map(id, matched))
        unmatched = [frames for frames in spoken if id(frames) not in claimed]

    decided = {frame.number: frame.done for frame in report.frames}
    cuts = {cut.turn: cut.heard_s for cut in report.interruptions}
    turns = [SpokenTurn(frames, [], None, [], cuts.get(frames[0].turn)) for frames in unmatched]
    for frames, chunks in zip(matched, heard, strict=True):
        start = frames[0].push if frames else None
        if report.lite:  # its speech is credited to the frame at which it decided that the user had finished
            start = decided.get(chunks[0].source or 0)
        cut_at_s = cuts.get(chunks[0].turn)
        first_audio_ms = None
        if start is not None and start <= chunks[0].complete and cut_at_s != 0:
            first_audio_ms = chunks[0].complete - start
        turns.append(SpokenTurn(frames, chunks, first_audio_ms, _gaps(_begun(chunks, cut_at_s)), cut_at_s))
    return sorted(turns, key=lambda turn: (turn.frames[0].push or 0) if turn.frames else turn.chunks[0].complete)


def is_silent(chunk: Chunk) -> bool:
    return chunk.rms is not None and chunk.rms < SILENCE_RMS


def _begun(chunks: list[Chunk], cut_at_s: float | None) -> list[Chunk]:
    """The chunks that had begun to play when the turn was cut off. Nobody waited for the others."""
    if cut_at_s is None:
        return chunks
    starts = accumulate((chunk.seconds for chunk in chunks), initial=0.0)
    return [chunk for chunk, start in zip(chunks, starts, strict=False) if 1000 * (cut_at_s - start) >= _ROUNDING_MS]


def _gaps(chunks: list[Chunk]) -> list[Gap]:
    """The waits of a player that starts at the first chunk, and plays each as soon as it can."""
    chunks = [chunk for chunk in chunks if chunk.seconds > 0]
    while chunks and is_silent(chunks[-1]):  # nobody hears a wait for closing silence
        chunks.pop()
    gaps = []
    played = chunks[0].complete if chunks else 0.0
    for chunk in chunks:
        if chunk.complete - played >= _ROUNDING_MS:
            gaps.append(Gap(played, chunk.complete - played))
            played = chunk.complete
        played += 1000 * chunk.seconds
    return gaps
