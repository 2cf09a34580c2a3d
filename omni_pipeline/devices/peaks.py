"""Samples the cards during a run. Decoding comes in bursts, so a mean would say little: peaks are kept."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

from omni_pipeline.devices.cards import Card, find_card

Peaks = dict[str, float]

_INTERVAL_S = 0.4
_MOST_AT_ONCE = 6  # npu-smi can take longer than the interval, so calls overlap

_log = logging.getLogger(__name__)


@contextmanager
def watch_devices(devices: Iterable[str]) -> Iterator[dict[str, Peaks]]:
    """Each device's highest readings, with their count and rate. They are complete once the block has ended."""
    with ExitStack() as stack:
        yield {device: stack.enter_context(_watch(device)) for device in sorted(set(devices) - {"cpu"})}


@contextmanager
def _watch(device: str) -> Iterator[Peaks]:
    peaks: Peaks = {"samples": 0}
    card = find_card(device)
    sampler = card and _Sampler(card, peaks)
    try:
        yield peaks
    finally:
        if sampler:
            sampler.stop()
        if not peaks["samples"]:
            _log.warning("warning: the driver gave no reading of %s, so the report has no peaks for it", device)


class _Sampler:
    def __init__(self, card: Card, peaks: Peaks) -> None:
        self._card, self._peaks = card, peaks
        self._lock, self._stopping = threading.Lock(), threading.Event()
        self._began = time.monotonic()
        self._threads = [
            threading.Thread(target=self._sample, args=(turn,), name="omni-sampler", daemon=True)
            for turn in range(_MOST_AT_ONCE)
        ]
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        self._stopping.set()
        seconds = time.monotonic() - self._began
        for thread in self._threads:
            thread.join()
        self._peaks["samples_per_s"] = round(self._peaks["samples"] / max(seconds, _INTERVAL_S), 2)

    def _sample(self, turn: int) -> None:
        """The threads take the ticks in turn."""
        due = self._began + turn * _INTERVAL_S
        while due == self._began or not self._stopping.wait(due - time.monotonic()):
            usage = self._card.usage()
            with self._lock:
                self._peaks["samples"] += bool(usage)
                self._peaks.update({name: max(value, self._peaks.get(name, 0)) for name, value in usage.items()})
            due = max(due + _MOST_AT_ONCE * _INTERVAL_S, time.monotonic())
