"""`lite`'s Whisper beside any engine, for clients that want the user's words."""

from __future__ import annotations

import asyncio
import os
from collections.abc import AsyncIterator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from omni_pipeline import OmniError
from omni_pipeline.events import INPUT_RATE, Floats
from omni_pipeline.lite.models import find_whisper
from omni_pipeline.lite.turns import STEP, SpeechDetector, SpeechModel
from omni_pipeline.runtime.placement import Placement
from omni_pipeline.server.errors import RequestError
from omni_pipeline.server.openai.errors import ApiError

if TYPE_CHECKING:
    from omni_pipeline.lite.whisper import Transcriber

_MOST_THREADS = 4
_FILES_AT_ONCE = 2
_UNSPACED = ("zh", "ja", "yue", "th")  # languages with no spaces between their words
# In the detector's steps of 32 ms.
_LEAST_SPEECH = 3
_PAUSE = 32  # that ends a segment
_MARGIN = 10  # kept on either side of it
_LONGEST = 875  # 28 s, since Whisper takes 30


class Segment(NamedTuple):
    start_s: float
    end_s: float
    text: str
    language: str


def joined(segments: Sequence[Segment]) -> str:
    return "".join(each.text if each.language in _UNSPACED else f" {each.text}" for each in segments).strip()


class Scribe:
    """It is loaded when first wanted, and runs on the CPU. Clients take turns at it, a segment at a time."""

    def __init__(self) -> None:
        self.files = asyncio.Semaphore(_FILES_AT_ONCE)  # held while an upload is decoded and transcribed
        self._thread = ThreadPoolExecutor(1, "omni-scribe")

    def prepare(self) -> None:
        """Load in the background. If that fails, the first transcript tries again and says why."""

        def load() -> None:
            with suppress(OmniError):
                self._whisper.warm_up()

        if "_whisper" not in vars(self):
            self._thread.submit(load)

    async def segments(self, sound: Floats, language: str | None = None) -> AsyncIterator[Segment]:
        """What is said, in the language that is spoken unless one is named. Whisper never gets silence to fill."""
        scores = await asyncio.to_thread(self._scores, sound)
        for first, last in _spans(scores):
            segment = await asyncio.wrap_future(self._thread.submit(self._hear, sound, first, last, language))
            if segment.text:
                yield segment

    @cached_property
    def _speech_model(self) -> SpeechModel:
        return SpeechModel(threads=1)

    @cached_property
    def _whisper(self) -> Transcriber:
        from omni_pipeline.backends.builtin.layers import bind
        from omni_pipeline.lite.whisper import Transcriber

        threads = min(len(os.sched_getaffinity(0)), _MOST_THREADS)
        try:
            return Transcriber(find_whisper(), bind(Placement(threads=threads)))
        except OmniError as error:
            raise RequestError(503, f"there are no transcripts without Whisper: {error}") from None

    def _scores(self, sound: Floats) -> Floats:
        detector = SpeechDetector(self._speech_model)
        steps = np.pad(sound, (0, -len(sound) % STEP)).reshape(-1, STEP)
        return np.array([detector(step) for step in steps], np.float32)

    def _hear(self, sound: Floats, first: int, last: int, language: str | None) -> Segment:
        start, end = first * STEP, min(last * STEP, len(sound))
        whisper = self._whisper
        code = language.lower().replace("_", "-").partition("-")[0] if language else None  # as in en-US
        if code and code not in whisper.languages:
            message = f"language should be an ISO 639-1 code that Whisper knows, such as en or zh, not {language!r}"
            raise ApiError(message, "invalid_language_format", "language")
        transcript = whisper.hear(sound[start:end], code)
        return Segment(start / INPUT_RATE, end / INPUT_RATE, transcript.text, transcript.language)


def _spans(scores: Floats) -> Iterator[tuple[int, int]]:
    """The stretches of speech, in steps. One that is too long is cut where it is quietest."""
    voiced = np.flatnonzero(scores >= 0.5)
    for run in np.split(voiced, np.flatnonzero(np.diff(voiced) > _PAUSE) + 1):
        if len(run) < _LEAST_SPEECH:
            continue
        first, last = max(int(run[0]) - _MARGIN, 0), int(run[-1]) + _MARGIN
        while last - first > _LONGEST:
            middle = first + _LONGEST // 2
            cut = middle + int(np.argmin(scores[middle : first + _LONGEST - _PAUSE]))
            yield first, cut
            first = cut
        yield first, last
