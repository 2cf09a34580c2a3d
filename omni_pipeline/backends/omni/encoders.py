"""The build's VPM and APM, on our own pixels and mel."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from omni_pipeline.backends.omni.library import Library, ShimObject, require_only_seat
from omni_pipeline.errors import OmniError
from omni_pipeline.events import Floats
from omni_pipeline.minicpm.interfaces import AudioChunk
from omni_pipeline.runtime.placement import Placement
from omni_pipeline.weights.gguf_file import GgufFile

_MOST_PATCHES = 1024  # along one side: the encoder has arrays of this size on its stack
_CHUNK_FRAMES = 100
_CHUNK_EMBEDDINGS = 10


class OmniVision(ShimObject):
    def __init__(self, library: Library, file: GgufFile, placement: Placement) -> None:
        self._shape = file.expect("resampler.query", -1, -1)
        self._longest = _MOST_PATCHES * int(file.key("clip.vision.patch_size"))
        super().__init__(library, "vision", placement, file.path)

    def encode(self, pixels: Floats) -> Floats:
        if max(pixels.shape) > self._longest:
            raise OmniError(f"the picture is too narrow for llama.cpp-omni: a side has over {_MOST_PATCHES} patches")
        embeddings = np.empty(self._shape, np.float32)
        self._call("encode", np.ascontiguousarray(pixels.transpose(1, 2, 0), np.float32), embeddings)
        return embeddings


class OmniAudio(ShimObject):
    """The build's APM, with one seat. It gets whole seconds, since its graph has one length and no mask."""

    def __init__(self, library: Library, file: GgufFile, placement: Placement) -> None:
        self._width = file.shape("audio_projector.linear2.weight")[0]
        self._heard: list[Floats] = []  # what the cache should hold
        self._displaced = False  # it holds a clip instead
        super().__init__(library, "audio", placement, file.path)

    def stream(self, chunks: Sequence[AudioChunk]) -> list[Floats]:
        ((seat, mel, lead),) = chunks
        require_only_seat(seat)
        if self._displaced:
            self._from_empty(self._heard)
            self._displaced = False
        self._heard.append(mel[:, 2 * lead : -2].copy())  # it cannot drop the positions that are only context
        return [self._encode(self._heard[-1])]

    def clip(self, mel: Floats) -> Floats:
        """Second after second through the cache, which attends as the block mask does."""
        frames = mel.shape[1]
        padded = np.pad(mel, ((0, 0), (0, -frames % _CHUNK_FRAMES)), constant_values=mel.min())
        self._displaced = True
        embeddings = self._from_empty(np.split(padded, padded.shape[1] // _CHUNK_FRAMES, axis=1))
        return np.concatenate(embeddings)[: (frames + 1) * _CHUNK_EMBEDDINGS // _CHUNK_FRAMES]

    def clear(self, seat: int) -> None:
        require_only_seat(seat)
        self._heard = []
        self._displaced = False
        self._call("reset")

    def _from_empty(self, chunks: list[Floats]) -> list[Floats]:
        self._call("reset")
        return [self._encode(chunk) for chunk in chunks]

    def _encode(self, chunk: Floats) -> Floats:
        embeddings = np.empty((_CHUNK_EMBEDDINGS, self._width), np.float32)
        self._call("encode", np.ascontiguousarray(chunk, np.float32), embeddings)
        return embeddings
