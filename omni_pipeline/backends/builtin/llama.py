"""A decoder on llama.cpp's C API, fed embeddings so that tokens, sound and pictures share one batch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import llama_cpp
import numpy as np
from gguf import GGMLQuantizationType

from omni_pipeline.backends.builtin import llama_log
from omni_pipeline.backends.builtin.llama_device import load_model
from omni_pipeline.devices.ggml import check_splits, nan_cause
from omni_pipeline.errors import OmniError
from omni_pipeline.events import Floats
from omni_pipeline.llm.decoder import NOT_ASKED, Feed, Generation, Output, Position, generate_on_host, input_rows
from omni_pipeline.runtime.placement import Placement
from omni_pipeline.settings import Settings
from omni_pipeline.weights.gguf_file import GgufFile

_BATCH = 256  # rows in one call: a unit with a picture has 79


class LlamaDecoder:
    seats = 1

    def __init__(self, file: GgufFile, placement: Placement, settings: Settings, tokens_only: bool = False) -> None:
        """With `tokens_only`, llama.cpp looks the tokens up, as it must if a model scales or extends its embeddings."""
        device = placement.device
        self.model = load_model(file, device, settings.gpu_layers, settings.flash_attention, settings.kv_cache)
        self.nan_cause = nan_cause(device, settings.flash_attention)
        self.capacity = settings.context or int(llama_cpp.llama_model_n_ctx_train(self.model))
        with llama_log.recording() as log:
            context = llama_cpp.llama_init_from_model(self.model, _context_params(self.capacity, placement, settings))
        if not context:
            llama_cpp.llama_model_free(self.model)
            raise file.error(f"llama.cpp cannot make a context of {self.capacity} positions: {llama_log.reason()}")
        self._file = file
        self._tokens_only = tokens_only
        self._context = context
        self._memory = llama_cpp.llama_get_memory(context)
        self._tokens = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self.model))
        self._width = llama_cpp.llama_model_n_embd(self.model)
        self._batch = llama_cpp.llama_batch_init(_BATCH, 0 if tokens_only else self._width, 1)
        for row in range(_BATCH):
            self._batch.n_seq_id[row] = 1
            self._batch.seq_id[row][0] = 0
        self._length = 0
        self._clean = True
        self._gives_hidden = False
        try:
            check_splits(file, device, settings.gpu_layers, log)
        except OmniError:
            self.close()
            raise

    def step(self, feeds: Sequence[Feed]) -> list[Output]:
        return [self._feed(feed) for feed in feeds]

    def generate(self, generations: Sequence[Generation]) -> list[list[int]]:
        return generate_on_host(self, generations)

    def length(self, seat: int) -> int:
        return self._length

    def forget(self, seat: int, first: int, count: int) -> None:
        if not llama_cpp.llama_memory_seq_rm(self._memory, seat, first, first + count):
            raise OmniError(f"llama.cpp could not evict positions {first} to {first + count}")
        if first + count < self._length:  # on a model that cannot shift, even an empty shift aborts
            if not llama_cpp.llama_memory_can_shift(self._memory):
                raise OmniError("llama.cpp cannot slide this model's context")
            llama_cpp.llama_memory_seq_add(self._memory, seat, first + count, -1, -count)
        self._length -= count

    def clear(self, seat: int) -> None:
        if not self._clean:
            llama_cpp.llama_memory_clear(self._memory, True)
        self._length = 0
        self._clean = True

    def close(self) -> None:
        llama_cpp.llama_batch_free(self._batch)
        llama_cpp.llama_free(self._context)
        llama_cpp.llama_model_free(self.model)

    def _feed(self, feed: Feed) -> Output:
        # While hidden states are on, every row of a batch pays for the output head. So the last row then goes alone.
        bulk = feed.positions[:-1] if feed.hidden else feed.positions
        for start in range(0, len(bulk), _BATCH):
            is_last = not feed.hidden and start + _BATCH >= len(bulk)
            self._decode(bulk[start : start + _BATCH], logits=feed.logits and is_last, hidden=False)
        logits = hidden = NOT_ASKED
        if feed.hidden:
            self._decode(feed.positions[-1:], logits=True, hidden=True)
            hidden = _copy(llama_cpp.llama_get_embeddings_ith(self._context, -1), self._width)
        if feed.logits:
            logits = _copy(llama_cpp.llama_get_logits_ith(self._context, -1), self._tokens)
        return Output(logits, hidden)

    def _decode(self, positions: Sequence[Position], *, logits: bool, hidden: bool) -> None:
        batch, count = self._batch, len(positions)
        if hidden != self._gives_hidden:
            llama_cpp.llama_set_embeddings(self._context, hidden)
            self._gives_hidden = hidden
        batch.n_tokens = count
        if self._tokens_only:
            np.ctypeslib.as_array(batch.token, (count,))[:] = positions
        else:
            np.ctypeslib.as_array(batch.embd, (count, self._width))[:] = input_rows(self._file, positions)
        for row in range(count):
            batch.pos[row] = self._length + row
            batch.logits[row] = logits and row == count - 1
        self._clean = False
        if status := llama_cpp.llama_decode(self._context, batch):
            reason = llama_log.reason()
            raise OmniError(f"llama.cpp could not decode at position {self._length} (status {status}): {reason}")
        llama_cpp.llama_synchronize(self._context)  # so that a stage's time covers its own stream's work
        self._length += count


def _context_params(capacity: int, placement: Placement, settings: Settings) -> llama_cpp.llama_context_params:
    params: llama_cpp.llama_context_params = llama_cpp.llama_context_default_params()
    params.n_ctx = max(capacity, _BATCH)  # llama.cpp cuts the batch down to the context, and aborts on a larger one
    params.n_batch = _BATCH
    params.n_ubatch = settings.micro_batch
    params.type_k = params.type_v = GGMLQuantizationType[settings.kv_cache.upper()]
    params.n_outputs_max = 1
    params.n_threads = params.n_threads_batch = placement.threads
    params.pooling_type = llama_cpp.LLAMA_POOLING_TYPE_NONE
    params.flash_attn_type = int(settings.flash_attention)  # never "auto", which turns it on where it is unsafe
    params.offload_kqv = params.op_offload = placement.device != "cpu"
    return params


def _copy(pointer: Any, count: int) -> Floats:
    return np.array(np.ctypeslib.as_array(pointer, (count,)))
