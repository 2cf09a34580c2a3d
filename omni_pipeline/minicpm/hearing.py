"""Sound to LLM embeddings: the APM's streaming rules."""

from __future__ import annotations

import numpy as np

from omni_pipeline.events import Floats
from omni_pipeline.minicpm.bundle import MEL_BINS
from omni_pipeline.minicpm.interfaces import AudioChunk, AudioEncoder
from omni_pipeline.minicpm.mel import CLIP_SAMPLES, FFT, MelStream, clip_mel
from omni_pipeline.weights.gguf_file import GgufFile

EMBEDDING_SAMPLES = 1600

_CHUNK_POSITIONS = 50
_CONTEXT_POSITIONS = 2


class Hearing:
    """Each method returns the features that it made, and their embeddings."""

    def __init__(self, file: GgufFile, encoder: AudioEncoder) -> None:
        filters = np.asarray(file.key("filters"), np.float32)
        if filters.size != MEL_BINS * (FFT // 2 + 1):
            raise file.error(f"not the expected model: its mel filters have {filters.size} values")
        self._filters = filters.reshape(MEL_BINS, -1)
        self._capacity = file.shape("encoder.positional_embedding")[0]
        self._encoder = encoder
        self.reset()

    def reset(self) -> None:
        self._mel = MelStream(self._filters)
        self._encoder.clear(0)
        self._cached = 0
        self._started = False

    def second(self, samples: Floats) -> tuple[Floats, Floats]:
        if self._cached + _CHUNK_POSITIONS + _CONTEXT_POSITIONS >= self._capacity:
            self._encoder.clear(0)
            self._cached = 0
        mel = self._mel.push(samples)
        (embeddings,) = self._encoder.stream([AudioChunk(0, mel, lead=int(self._started))])
        self._cached += _CHUNK_POSITIONS
        self._started = True
        return mel, embeddings

    def clip(self, samples: Floats) -> tuple[Floats, Floats]:
        starts = range(0, len(samples) - EMBEDDING_SAMPLES + 1, CLIP_SAMPLES)  # a shorter rest has no embedding
        mels = [clip_mel(self._filters, samples[start : start + CLIP_SAMPLES]) for start in starts]
        return np.concatenate(mels, axis=1), np.concatenate([self._encoder.clip(mel) for mel in mels])
