"""The embeddings of pictures and clips that chats have sent, so that one sent again is not encoded again."""

from __future__ import annotations

import hashlib
import threading
from collections.abc import Hashable
from typing import Any

import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray

from omni_pipeline.events import Floats

_ENTRY_BYTES = 512  # for a key and an array's header


def content_key(array: NDArray[Any]) -> Hashable:
    """The same for two arrays only if their shapes, types and values are."""
    return array.shape, array.dtype.str, hashlib.sha256(np.ascontiguousarray(array).data).digest()


class EmbeddingCache:
    """An engine's encoders share one, from their own threads. The least recently used entries leave first.

    It is keyed by content, and holds only what an encoder computed alone, so an entry is the same whoever made it.
    """

    def __init__(self, most_bytes: int = 0) -> None:
        self._entries = LRUCache[Hashable, Floats](most_bytes, getsizeof=_size)
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> Floats | None:
        with self._lock:
            return self._entries.get(key)

    def put(self, key: Hashable, embeddings: Floats) -> None:
        if _size(embeddings) <= self._entries.maxsize:
            kept = embeddings.copy()  # a view would hold on to more than is counted
            kept.flags.writeable = False
            with self._lock:
                self._entries[key] = kept


def _size(embeddings: Floats) -> int:
    return embeddings.nbytes + _ENTRY_BYTES
