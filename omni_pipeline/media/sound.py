"""A file's sound in mono: every channel of every track, a second at a time."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from pathlib import Path

import numpy as np

from omni_pipeline.events import INPUT_RATE, Floats
from omni_pipeline.media.container import wav_is_cut_short
from omni_pipeline.media.length import check_length as check_length
from omni_pipeline.media.length import checked_seconds
from omni_pipeline.media.packets import open_readers
from omni_pipeline.media.source import Source
from omni_pipeline.media.track import Track

_INVERTED = -0.5  # correlation with an earlier channel
_ROUNDING_S = 1e-9


class SoundTrack:
    """A clip's sound, whole and in memory. One that is longer than `longest_s` is refused."""

    def __init__(self, path: Path | Source, name: object, longest_s: float, rate: int = INPUT_RATE) -> None:
        source = path if isinstance(path, Source) else Source(path, name)
        checked_seconds(source, longest_s)
        with open_readers(source, video=False) as readers:
            tracks = [Track(source, reader, rate) for reader in readers]
            self._seconds_of_sound = list(mixed_seconds(tracks, rate, longest_s, source.name))
        self.seconds = Fraction(sum(map(len, self._seconds_of_sound)), rate)
        self.damaged = wav_is_cut_short(source) or any(track.damaged for track in tracks)

    def __iter__(self) -> Iterator[Floats]:
        return iter(self._seconds_of_sound)


def mixed_seconds(tracks: Sequence[Track], rate: int, longest_s: float, name: object) -> Iterator[Floats]:
    """Each second of `tracks` together. The last may be shorter."""
    cut = [_seconds(_within(track, longest_s, name), rate) for track in tracks]
    for second, parts in enumerate(itertools.zip_longest(*cut)):
        if second < longest_s:  # anything later is an encoder's padding
            yield _mix([_mix(list(part)) for part in parts if part is not None])


def _within(track: Track, longest_s: float, name: object) -> Iterator[Floats]:
    for block in track:
        if track.seconds > longest_s + _ROUNDING_S:
            check_length(track.seconds - track.padding_s, longest_s, name)
        yield block


def _seconds(blocks: Iterable[Floats], rate: int) -> Iterator[Floats]:
    """Blocks of [channels, samples], cut anew into seconds."""
    second = np.zeros((1, rate), np.float32)
    filled = 0
    for block in blocks:
        while block.size:
            if len(block) > len(second):
                second = np.concatenate([second, np.zeros((len(block) - len(second), rate), np.float32)])
            count = min(rate - filled, block.shape[1])
            second[: len(block), filled : filled + count] = block[:, :count]
            block = block[:, count:]
            filled += count
            if filled == rate:
                yield second
                second = np.zeros((1, rate), np.float32)
                filled = 0
    if filled:
        yield second[:, :filled]


def _mix(channels: Sequence[Floats]) -> Floats:
    """The sum of all channels, turned down to the level of the loudest.

    A mean would weaken a voice that has a channel to itself, and would cancel a pair of which one is wired in reverse.
    """
    if len(channels) == 1:
        return channels[0]
    length = max(map(len, channels))
    rows = np.stack([np.pad(channel, (0, length - len(channel))) for channel in channels])
    levels = np.sqrt(np.square(rows).sum(axis=1))
    for index in range(1, len(rows)):
        products = np.einsum("cs,s->c", rows[:index], rows[index])
        if (products < _INVERTED * levels[:index] * levels[index]).any():
            rows[index] *= -1
    total: Floats = rows.sum(axis=0)
    level = np.sqrt(np.square(total).sum())
    if level > levels.max():
        total *= levels.max() / level
    return total
