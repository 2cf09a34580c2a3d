"""Sound to LLM embeddings: the APM's streaming rules."""

from __future__ import annotations

import numpy as np

from omni_pipeline.events import Floats
from omni_pipeline.minicpm.bundle import MEL_BINS
from omni_pipeline.minicpm.interfaces import AudioChunk, AudioEncoder
from omni_pipeline.minicpm.mel import CLIP_SAMPLES, FFT, MelStream, clip_mel
from omni_pipeline.runtime.batch import Computing, batched, in_its_turn
from omni_pipeline.weights.gguf_file import GgufFile

EMBEDDING_SAMPLES = 1600

_CHUNK_POSITIONS = 50
_CONTEXT_POSITIONS = 2


class Hearing:
    """One conversation's hearing. Each method returns the features that it made, and their embeddings."""

    def __init__(self, file: GgufFile, encoder: AudioEncoder, seat: int) -> None:
        filters = np.asarray(file.key("filters"), np.float32)
        if filters.size != MEL_BINS * (FFT // 2 + 1):
            raise file.error(f"not the expected model: its mel filters have {filters.size} values")
        self._filters = filters.reshape(MEL_BINS, -1)
        self._capacity = file.shape("encoder.positional_embedding")[0]
        self._encoder = encoder
        self._seat = seat
        self._mel = MelStream(self._filters)
        self._cached = 0
        self._lead = 0  # the first second has no earlier sound for context
        encoder.clear(seat)

    def second(self, samples: Floats) -> Computing[tuple[Floats, Floats]]:
        if self._cached + _CHUNK_POSITIONS + _CONTEXT_POSITIONS >= self._capacity:
            self._encoder.clear(self._seat)
            self._cached = 0
        mel = self._mel.push(samples)
        embeddings = yield from batched(self._encoder.stream, AudioChunk(self._seat, mel, self._lead))
        self._cached += _CHUNK_POSITIONS
        self._lead = 1
        return mel, embeddings

    def clip(self, samples: Floats) -> Computing[tuple[Floats, Floats]]:
        starts = range(0, len(samples) - EMBEDDING_SAMPLES + 1, CLIP_SAMPLES)  # a shorter rest has no embedding
        mels, embeddings = [], []
        for start in starts:
            mels.append(clip_mel(self._filters, samples[start : start + CLIP_SAMPLES]))
            embeddings.append((yield from in_its_turn(self._encoder.clip, mels[-1])))
        return np.concatenate(mels, axis=1), np.concatenate(embeddings)
