"""The default microphone and loudspeaker, through PortAudio."""

from __future__ import annotations

import queue
import threading
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any, Self

import numpy as np
import soxr

from omni_pipeline.errors import OmniError
from omni_pipeline.events import INPUT_RATE, Floats, Frame, Speech
from omni_pipeline.runtime.stage import Event, Interrupted

_BLOCKS_PER_SECOND = 20
_MOST_LAG_S = 30
_SILENT_DEVICE_S = 5


class Microphone:
    """Live sound, in and out. Iterate over it for frames, inside a `with` block, and give `play` every event."""

    has_pictures = False
    expected_seconds = None
    notices = ()

    def __init__(self) -> None:
        try:
            import sounddevice
        except OSError:
            raise OmniError("--mic needs the PortAudio library (Debian: apt install libportaudio2)") from None
        self._library = sounddevice
        self._rates = {kind: self._rate(kind) for kind in ("input", "output")}
        self._blocks: queue.SimpleQueue[Floats | None] = queue.SimpleQueue()
        self._unplayed: Floats = np.empty(0, np.float32)
        self._resampler: Any = None
        self._lock = threading.Lock()
        self._streams = ExitStack()
        self.overflows = 0

    def __enter__(self) -> Self:
        with ExitStack() as streams:
            self._start(streams, "input", self._library.InputStream, self._record)
            self._start(streams, "output", self._library.OutputStream, self._sound)
            self._streams = streams.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._streams.close()
        self._blocks.put(None)

    def __iter__(self) -> Iterator[Frame]:
        resampler = soxr.ResampleStream(self._rates["input"], INPUT_RATE, 1)
        try:
            while (block := self._blocks.get(timeout=_SILENT_DEVICE_S)) is not None:
                if self._blocks.qsize() > _MOST_LAG_S * _BLOCKS_PER_SECOND:
                    raise OmniError(f"this host has fallen {_MOST_LAG_S} s behind the microphone: it is too slow")
                yield Frame(resampler.resample_chunk(block))
        except queue.Empty:
            raise OmniError(f"the microphone has sent nothing for {_SILENT_DEVICE_S} s: was it unplugged?") from None

    def play(self, event: Event) -> None:
        if isinstance(event, Interrupted):
            self._resampler = None
            with self._lock:
                self._unplayed = self._unplayed[:0]
        elif isinstance(event, Speech):
            resampler = self._resampler or soxr.ResampleStream(event.rate, self._rates["output"], 1)
            samples = resampler.resample_chunk(event.samples, last=event.final)
            self._resampler = None if event.final else resampler
            with self._lock:
                self._unplayed = np.concatenate([self._unplayed, samples])

    def _start(self, streams: ExitStack, kind: str, stream: Any, callback: object) -> None:
        rate = self._rates[kind]
        try:
            streams.enter_context(stream(rate, rate // _BLOCKS_PER_SECOND, channels=1, callback=callback))
        except self._library.PortAudioError as error:
            raise OmniError(f"--mic: cannot open the audio {kind} device: {error}") from None

    def _rate(self, kind: str) -> int:
        try:
            return int(self._library.query_devices(kind=kind)["default_samplerate"])
        except (self._library.PortAudioError, ValueError):
            raise OmniError(f"--mic: this machine has no default audio {kind} device; use --input") from None

    def _record(self, block: Floats, _count: int, _time: object, status: Any) -> None:
        self.overflows += status.input_overflow
        self._blocks.put(block[:, 0].copy())

    def _sound(self, block: Floats, count: int, *_: object) -> None:
        with self._lock:
            samples, self._unplayed = self._unplayed[:count], self._unplayed[count:]
        block[:, 0] = np.pad(samples, (0, count - len(samples)))
