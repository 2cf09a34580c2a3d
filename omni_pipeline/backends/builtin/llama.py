"""A decoder on llama.cpp's C API, fed embeddings so that tokens, sound and pictures share one batch."""

from __future__ import annotations

import ctypes
import logging
import threading
from collections.abc import Sequence

import llama_cpp
import numpy as np

from omni_pipeline.errors import OmniError
from omni_pipeline.events import Floats
from omni_pipeline.gguf_file import GgufFile
from omni_pipeline.runtime.placement import Placement

_BATCH = 256  # rows in one call: a unit with a picture has 79
_ALL_LAYERS = 9999
_LOG_ERROR = 4

_log = logging.getLogger(__name__)
_errors = threading.local()


@llama_cpp.llama_log_callback  # type: ignore[untyped-decorator]
def _on_log(level: int, text: bytes, _: object) -> None:
    line = text.decode(errors="replace").strip()
    if level == _LOG_ERROR and not getattr(_errors, "first", ""):
        _errors.first = line
    if line.strip("."):
        _log.debug("%s", line)


def _reason() -> str:
    """llama.cpp's first complaint on this thread since the last call."""
    reason, _errors.first = getattr(_errors, "first", ""), ""
    return reason or "it gave no reason"


class LlamaDecoder:
    def __init__(self, file: GgufFile, placement: Placement, context: int, layers: int, flash_attention: bool) -> None:
        """`context` 0 is the model's own length; `layers` on the device, -1 is all."""
        llama_cpp.llama_log_set(_on_log, ctypes.c_void_p())
        llama_cpp.llama_backend_init()
        _reason()
        self._file = file
        self._model = _load_model(file, placement, layers)
        self.capacity = context or int(llama_cpp.llama_model_n_ctx_train(self._model))

        params = llama_cpp.llama_context_default_params()
        params.n_ctx, params.n_batch, params.n_ubatch = self.capacity, _BATCH, _BATCH
        params.n_outputs_max = 1
        params.n_threads = params.n_threads_batch = placement.threads
        params.pooling_type = llama_cpp.LLAMA_POOLING_TYPE_NONE
        params.flash_attn_type = int(flash_attention)  # never "auto", which turns it on where it is unsafe
        params.offload_kqv = params.op_offload = placement.device != "cpu"
        context_pointer = llama_cpp.llama_init_from_model(self._model, params)
        if not context_pointer:
            llama_cpp.llama_model_free(self._model)
            raise file.error(f"llama.cpp cannot make a context of {self.capacity} positions: {_reason()}")
        self._context = context_pointer
        self._memory = llama_cpp.llama_get_memory(self._context)
        self._vocabulary = llama_cpp.llama_model_get_vocab(self._model)
        self._tokens = llama_cpp.llama_vocab_n_tokens(self._vocabulary)
        self._width = llama_cpp.llama_model_n_embd(self._model)
        self._batch = llama_cpp.llama_batch_init(_BATCH, self._width, 1)
        for row in range(_BATCH):
            self._batch.n_seq_id[row], self._batch.seq_id[row][0] = 1, 0
        self._rows = np.ctypeslib.as_array(self._batch.embd, (_BATCH, self._width))
        self._positions = np.ctypeslib.as_array(self._batch.pos, (_BATCH,))
        self._outputs = np.ctypeslib.as_array(self._batch.logits, (_BATCH,))
        self._length = 0
        self._gives_hidden = False

    def tokenize(self, text: str) -> list[int]:
        data = text.encode(errors="replace")
        tokens = (llama_cpp.llama_token * (len(data) + 1))()
        count = llama_cpp.llama_tokenize(self._vocabulary, data, len(data), tokens, len(tokens), False, False)
        return list(tokens[:count])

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
        return np.array(np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(self._context, -1), (self._tokens,)))

    def hidden(self) -> Floats:
        return np.array(np.ctypeslib.as_array(llama_cpp.llama_get_embeddings_ith(self._context, -1), (self._width,)))

    def forget(self, first: int, count: int) -> None:
        if not llama_cpp.llama_memory_seq_rm(self._memory, 0, first, first + count):
            raise OmniError(f"llama.cpp could not evict positions {first} to {first + count}")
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
            raise OmniError(f"llama.cpp could not decode at position {self._length} (status {status}): {_reason()}")
        llama_cpp.llama_synchronize(self._context)  # so that a stage's time covers the device's work
        self._length += count


def _load_model(file: GgufFile, placement: Placement, layers: int) -> llama_cpp.llama_model_p:
    kind, _, index = placement.device.partition(":")
    params = llama_cpp.llama_model_default_params()
    params.n_gpu_layers = 0
    if kind != "cpu":
        if not llama_cpp.llama_supports_gpu_offload():
            raise OmniError(f"device {placement.device}: llama-cpp-python was built without it; see docs/install.md")
        params.n_gpu_layers = _ALL_LAYERS if layers < 0 else layers
        params.split_mode, params.main_gpu = llama_cpp.LLAMA_SPLIT_MODE_NONE, int(index)
    model: llama_cpp.llama_model_p | None = llama_cpp.llama_model_load_from_file(bytes(file.path), params)
    if not model:
        raise file.error(f"llama.cpp cannot load it: {_reason()}")
    return model
