"""The LLM or the TTS on the build's libllama."""

from __future__ import annotations

from collections.abc import Sequence
from ctypes import byref, c_int
from functools import cached_property

import numpy as np
from gguf import GGMLQuantizationType

from omni_pipeline.backends.omni.library import Library, ShimObject
from omni_pipeline.backends.tags import Tags
from omni_pipeline.devices.ggml import check_arrived, check_loadable, check_splits, nan_cause
from omni_pipeline.errors import OmniError
from omni_pipeline.events import Floats
from omni_pipeline.llm.decoder import NOT_ASKED, Feed, Generation, Output, generate_on_host, input_rows
from omni_pipeline.runtime.placement import Placement
from omni_pipeline.settings import Settings
from omni_pipeline.weights.gguf_file import GgufFile


class OmniDecoder(ShimObject):
    def __init__(self, library: Library, file: GgufFile, placement: Placement, settings: Settings) -> None:
        self.seats = 1
        self._file = file
        self._length = 0
        self._tokens, self._width = file.expect("token_embd.weight", -1, -1)
        self.capacity = settings.context or int(file.key(f"{file.key('general.architecture')}.context_length"))
        device, layers, flash_attention = placement.device, settings.gpu_layers, settings.flash_attention
        self.nan_cause = nan_cause(device, flash_attention)
        check_loadable(file, device, layers, flash_attention, settings.kv_cache)
        cache = self.capacity, settings.micro_batch, GGMLQuantizationType[settings.kv_cache.upper()]
        super().__init__(library, "decoder", placement, file.path, *cache, layers, flash_attention)
        try:
            check_arrived(file, device, layers, self._load_log)
            check_splits(file, device, layers, self._load_log)
        except OmniError:
            self.close()
            raise

    def tokenize(self, text: str) -> list[int]:
        return [token for part in self._tags.split(text) for token in self._tokenize(part)]

    @cached_property
    def _tags(self) -> Tags:
        return Tags(self._file)

    def _tokenize(self, data: bytes) -> list[int]:
        count = c_int()
        tokens = np.empty(len(data) + 1, np.int32)
        self._call("tokenize", data, len(data), tokens, byref(count))
        return [int(token) for token in tokens[: count.value]]

    def step(self, feeds: Sequence[Feed]) -> list[Output]:
        (feed,) = feeds
        self._call("feed", input_rows(self._file, feed.positions).astype(np.float32), feed.logits, feed.hidden)
        self._length += len(feed.positions)
        logits = self._read("logits", self._tokens) if feed.logits else NOT_ASKED
        hidden = self._read("hidden", self._width) if feed.hidden else NOT_ASKED
        return [Output(logits, hidden)]

    def takes_guess(self, after: int) -> bool:
        return False  # the shim gives the outputs of one position in a pass

    def generate(self, generations: Sequence[Generation]) -> list[list[int]]:
        return generate_on_host(self, generations)

    def length(self, seat: int) -> int:
        return self._length

    def forget(self, seat: int, first: int, count: int) -> None:
        self._call("forget", first, count)
        self._length -= count

    def clear(self, seat: int) -> None:
        self._call("reset")
        self._length = 0

    def _read(self, name: str, size: int) -> Floats:
        values = np.empty(size, np.float32)
        self._call(name, values)
        return values
