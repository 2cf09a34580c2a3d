"""The default microphone and loudspeaker, through PortAudio, with the loudspeaker's echo taken out."""

from __future__ import annotations

import queue
import threading
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any, Self

import numpy as np
import pywebrtc_audio
import soxr

from omni_pipeline.errors import OmniError
from omni_pipeline.events import INPUT_RATE, Floats, Frame, Picture, Speech
from omni_pipeline.runtime.stage import Event, Interrupted

_BLOCKS_PER_SECOND = 20
_MOST_LAG_S = 30
_SILENT_DEVICE_S = 5
_ECHO_FRAME = INPUT_RATE // 100  # the canceller works on 10 ms at a time


class EchoCanceller:
    """Takes what the loudspeaker played out of what the microphone heard, with WebRTC's AEC3."""

    def __init__(self, rate: int) -> None:
        self._resampler = soxr.ResampleStream(rate, INPUT_RATE, 2)
        self._processor = pywebrtc_audio.EchoCanceller(sample_rate=INPUT_RATE)
        self._held: Floats = np.empty((0, 2), np.float32)

    def __call__(self, heard: Floats, played: Floats) -> Floats:
        """Blocks of one length, from the same moment. The result is at 16 kHz."""
        both = np.concatenate([self._held, self._resampler.resample_chunk(np.stack([heard, played], axis=1))])
        whole, self._held = np.split(both, [len(both) - len(both) % _ECHO_FRAME])
        near, far = np.ascontiguousarray(whole.T)
        return np.asarray(self._processor.process(near, far), np.float32) if len(whole) else near


class Microphone:
    """Live sound, in and out. Iterate over it for frames, inside a `with` block, and give `play` every event."""

    expected_seconds = None
    notices = ()

    def __init__(self, still: Picture | None = None) -> None:
        """`still` is shown all the while."""
        try:
            import sounddevice
        except OSError:
            raise OmniError("--mic needs the PortAudio library (Debian: apt install libportaudio2)") from None
        self._library = sounddevice
        self._rate = min(self._default_rate(kind) for kind in ("input", "output"))
        self._pictures = () if still is None else (still,)
        self._blocks: queue.SimpleQueue[tuple[Floats, Floats] | None] = queue.SimpleQueue()  # heard, and played
        self._unplayed: Floats = np.empty(0, np.float32)
        self._resampler: Any = None
        self._lock = threading.Lock()
        self._stream = ExitStack()
        self.has_pictures = still is not None
        self.overflows = 0

    def __enter__(self) -> Self:
        """One stream for both directions, so that each block that was heard comes with the one that was played."""
        try:
            stream = self._library.Stream(self._rate, self._rate // _BLOCKS_PER_SECOND, channels=1, callback=self._swap)
            self._stream.enter_context(stream)
        except self._library.PortAudioError as error:
            raise OmniError(f"--mic: cannot open the audio devices at {self._rate} Hz: {error}") from None
        return self

    def __exit__(self, *_: object) -> None:
        self._stream.close()
        self._blocks.put(None)

    def __iter__(self) -> Iterator[Frame]:
        cancel_echo = EchoCanceller(self._rate)
        count = 0
        try:
            while (block := self._blocks.get(timeout=_SILENT_DEVICE_S)) is not None:
                if self._blocks.qsize() > _MOST_LAG_S * _BLOCKS_PER_SECOND:
                    raise OmniError(f"this host has fallen {_MOST_LAG_S} s behind the microphone: it is too slow")
                yield Frame(cancel_echo(*block), () if count % _BLOCKS_PER_SECOND else self._pictures)
                count += 1
        except queue.Empty:
            raise OmniError(f"the microphone has sent nothing for {_SILENT_DEVICE_S} s: was it unplugged?") from None

    def play(self, event: Event) -> None:
        if isinstance(event, Interrupted):
            self._resampler = None
            with self._lock:
                self._unplayed = self._unplayed[:0]
        elif isinstance(event, Speech):
            resampler = self._resampler or soxr.ResampleStream(event.rate, self._rate, 1)
            samples = resampler.resample_chunk(event.samples, last=event.final)
            self._resampler = None if event.final else resampler
            with self._lock:
                self._unplayed = np.concatenate([self._unplayed, samples])

    def _default_rate(self, kind: str) -> int:
        try:
            return int(self._library.query_devices(kind=kind)["default_samplerate"])
        except (self._library.PortAudioError, ValueError):
            raise OmniError(f"--mic: this machine has no default audio {kind} device; use --input") from None

    def _swap(self, heard: Floats, to_play: Floats, count: int, _time: object, status: Any) -> None:
        with self._lock:
            samples, self._unplayed = self._unplayed[:count], self._unplayed[count:]
        played = np.pad(samples, (0, count - len(samples)))
        to_play[:, 0] = played
        self.overflows += status.input_overflow
        self._blocks.put((heard[:, 0].copy(), played))
