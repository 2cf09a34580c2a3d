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
    peaks: dict[str, Peaks] = {device: {"samples": 0} for device in sorted(set(devices) - {"cpu"})}
    try:
        with ExitStack() as stack:
            for device in peaks:
                if card := find_card(device):
                    stack.enter_context(_sampling(card, peaks[device]))
            yield peaks
    finally:
        for device in peaks:
            if not peaks[device]["samples"]:
                _log.warning("warning: the driver gave no reading of %s, so the report has no peaks for it", device)


@contextmanager
def _sampling(card: Card, peaks: Peaks) -> Iterator[None]:
    """Read the card into `peaks` while the block runs, on threads that take the ticks in turn."""
    lock = threading.Lock()
    stopping = threading.Event()
    began = time.monotonic()

    def sample(turn: int) -> None:
        due = began + turn * _INTERVAL_S
        while due == began or not stopping.wait(due - time.monotonic()):  # even the shortest run gets one reading
            if usage := card.usage():
                with lock:
                    peaks["samples"] += 1
                    peaks.update({name: max(value, peaks.get(name, 0)) for name, value in usage.items()})
            due = max(due + _MOST_AT_ONCE * _INTERVAL_S, time.monotonic())

    turns = range(_MOST_AT_ONCE)
    threads = [threading.Thread(target=sample, args=[turn], name="omni-sampler", daemon=True) for turn in turns]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        stopping.set()
        seconds = time.monotonic() - began
        for thread in threads:
            thread.join()
        peaks["samples_per_s"] = round(peaks["samples"] / max(seconds, _INTERVAL_S), 2)
