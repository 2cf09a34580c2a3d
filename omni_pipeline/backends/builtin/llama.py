"""A decoder on llama.cpp's C API, fed embeddings so that tokens, sound and pictures share one batch."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import llama_cpp
import numpy as np
from gguf import GGMLQuantizationType

from omni_pipeline.backends.builtin import llama_log
from omni_pipeline.backends.builtin.llama_device import load_model
from omni_pipeline.backends.tags import Tags
from omni_pipeline.devices.ggml import check_splits, nan_cause
from omni_pipeline.errors import OmniError
from omni_pipeline.events import Floats
from omni_pipeline.llm.sampling import finite
from omni_pipeline.runtime.placement import Placement
from omni_pipeline.weights.gguf_file import GgufFile

_BATCH = 256  # rows in one call: a unit with a picture has 79


class LlamaDecoder:
    _TAKES_TOKENS = False  # a row is then a token's number, and not its embedding

    def __init__(
        self,
        file: GgufFile,
        placement: Placement,
        context: int,
        layers: int,
        flash_attention: bool,
        micro_batch: int = _BATCH,
        kv_cache: str = "f16",
    ) -> None:
        """`context` 0 is the model's own length; `layers` on the device, -1 is all."""
        self._file = file
        self._model = load_model(file, placement.device, layers, flash_attention, kv_cache)
        self._nan_cause = nan_cause(placement.device, flash_attention)
        self.capacity = context or int(llama_cpp.llama_model_n_ctx_train(self._model))

        params = llama_cpp.llama_context_default_params()
        # llama.cpp cuts the batch down to the context, and aborts on a larger one.
        params.n_ctx, params.n_batch, params.n_ubatch = max(self.capacity, _BATCH), _BATCH, min(micro_batch, _BATCH)
        params.type_k = params.type_v = GGMLQuantizationType[kv_cache.upper()]
        params.n_outputs_max = 1
        params.n_threads = params.n_threads_batch = placement.threads
        params.pooling_type = llama_cpp.LLAMA_POOLING_TYPE_NONE
        params.flash_attn_type = int(flash_attention)  # never "auto", which turns it on where it is unsafe
        params.offload_kqv = params.op_offload = placement.device != "cpu"
        with llama_log.recording() as log:
            context_pointer = llama_cpp.llama_init_from_model(self._model, params)
        if not context_pointer:
            llama_cpp.llama_model_free(self._model)
            raise file.error(f"llama.cpp cannot make a context of {self.capacity} positions: {llama_log.reason()}")
        self._context = context_pointer
        self._memory = llama_cpp.llama_get_memory(self._context)
        self._vocabulary = llama_cpp.llama_model_get_vocab(self._model)
        self._tokens = llama_cpp.llama_vocab_n_tokens(self._vocabulary)
        self._width = llama_cpp.llama_model_n_embd(self._model)
        self._batch = llama_cpp.llama_batch_init(_BATCH, 0 if self._TAKES_TOKENS else self._width, 1)
        for row in range(_BATCH):
            self._batch.n_seq_id[row], self._batch.seq_id[row][0] = 1, 0
        inputs, width = (self._batch.token, 1) if self._TAKES_TOKENS else (self._batch.embd, self._width)
        self._rows = np.ctypeslib.as_array(inputs, (_BATCH, width))
        self._positions = np.ctypeslib.as_array(self._batch.pos, (_BATCH,))
        self._outputs = np.ctypeslib.as_array(self._batch.logits, (_BATCH,))
        self._length = 0
        self._gives_hidden = False
        try:
            check_splits(file, placement.device, layers, log)
        except OmniError:
            self.close()
            raise

    def tokenize(self, text: str) -> list[int]:
        return [token for part in self._tags.split(text) for token in self._tokenize(part, special=False)]

    def embed(self, tokens: Sequence[int]) -> Floats:
        return self._file.rows("token_embd.weight", tokens)

    def feed(self, rows: Floats, *, logits: bool = True, hidden: bool = False) -> None:
        # While hidden states are on, every row of a batch pays for the output head.
        bulk = rows[:-1] if hidden else rows
        for start in range(0, len(bulk), _BATCH):
            self._decode(bulk[start : start + _BATCH], logits and not hidden and start + _BATCH >= len(bulk), False)
        if hidden:
            self._decode(rows[-1:], True, True)

    def logits(self) -> Floats:
        return self._read(llama_cpp.llama_get_logits_ith(self._context, -1), self._tokens, "the logits")

    def hidden(self) -> Floats:
        return self._read(llama_cpp.llama_get_embeddings_ith(self._context, -1), self._width, "the hidden state")

    def forget(self, first: int, count: int) -> None:
        if not llama_cpp.llama_memory_seq_rm(self._memory, 0, first, first + count):
            raise OmniError(f"llama.cpp could not evict positions {first} to {first + count}")
        if first + count < self._length:  # on a model that cannot shift, even an empty shift aborts
            if not llama_cpp.llama_memory_can_shift(self._memory):
                raise OmniError("llama.cpp cannot slide this model's context")
            llama_cpp.llama_memory_seq_add(self._memory, 0, first + count, -1, -count)
        self._length -= count

    def reset(self) -> None:
        # The data go too: masking multiplies by zero, which would not hide a NaN left by a failed conversation.
        llama_cpp.llama_memory_clear(self._memory, True)
        self._length = 0

    def close(self) -> None:
        llama_cpp.llama_batch_free(self._batch)
        llama_cpp.llama_free(self._context)
        llama_cpp.llama_model_free(self._model)

    @cached_property
    def _tags(self) -> Tags:
        return Tags(self._file)

    def _tokenize(self, data: bytes, special: bool) -> list[int]:
        count = -len(data) - 1
        while count < 0:  # it then says how much room it needs
            tokens = (llama_cpp.llama_token * -count)()
            count = llama_cpp.llama_tokenize(self._vocabulary, data, len(data), tokens, len(tokens), False, special)
        return list(tokens[:count])

    def _read(self, pointer: Any, count: int, what: str) -> Floats:
        values = np.array(np.ctypeslib.as_array(pointer, (count,)))
        return finite(values, what, self._nan_cause) if self._nan_cause else values

    def _decode(self, rows: Floats, output: bool, hidden: bool) -> None:
        count = len(rows)
        if hidden != self._gives_hidden:
            llama_cpp.llama_set_embeddings(self._context, hidden)
            self._gives_hidden = hidden
        self._batch.n_tokens = count
        self._rows[:count] = rows
        self._positions[:count] = np.arange(self._length, self._length + count)
        self._outputs[:count] = 0
        self._outputs[count - 1] = output
        if status := llama_cpp.llama_decode(self._context, self._batch):
            reason = llama_log.reason()
            raise OmniError(f"llama.cpp could not decode at position {self._length} (status {status}): {reason}")
        llama_cpp.llama_synchronize(self._context)  # so that a stage's time covers its own stream's work
        self._length += count
