"""Two things that llama.cpp's API offers only for a whole context, taken from the graph that it last ran.

Its switch for hidden states plans the graph anew at each change, and while it is on, every sequence gets a pass of its
own over the weights. And it can wipe the cache only for all sequences at once.
"""

from __future__ import annotations

import ctypes
from ctypes import c_char_p, c_int64, c_size_t, c_uint8, c_void_p
from functools import cached_property
from typing import Any

import llama_cpp
import numpy as np

from omni_pipeline.errors import OmniError
from omni_pipeline.events import Floats


def _ggml(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.CFUNCTYPE(result, *arguments)((name, llama_cpp.llama_cpp._lib))


_find = _ggml("ggml_graph_get_tensor", c_void_p, c_void_p, c_char_p)
_bytes = _ggml("ggml_nbytes", c_size_t, c_void_p)
_rows = _ggml("ggml_nrows", c_int64, c_void_p)
_read = _ggml("ggml_backend_tensor_get", None, c_void_p, c_void_p, c_size_t, c_size_t)
_fill = _ggml("ggml_backend_tensor_memset", None, c_void_p, c_uint8, c_size_t, c_size_t)


class LastGraph:
    """A backend sampler is shown each graph as it is built. Ours belongs to no sequence in use, and adds nothing."""

    def __init__(self, context: llama_cpp.llama_context_p, layers: int, seats: int) -> None:
        self._layers = layers
        self._seats = seats
        self._graph: int | None = None
        self._callbacks = llama_cpp.llama_sampler_i(
            backend_init=llama_cpp.llama_sampler_i_backend_init(lambda *_: True),
            backend_apply=llama_cpp.llama_sampler_i_backend_apply(self._on_build),
        )
        self._chain = llama_cpp.llama_sampler_chain_init(llama_cpp.llama_sampler_chain_default_params())
        llama_cpp.llama_sampler_chain_add(self._chain, llama_cpp.llama_sampler_init(self._callbacks, None))
        llama_cpp.llama_set_sampler(context, seats, self._chain)

    def hidden_states(self) -> Floats:
        """The final norm's output, with a row for each output of the last pass."""
        tensor = _find(self._graph, b"result_norm")
        if not tensor:
            raise OmniError("llama.cpp gives no hidden states for this model")
        states = np.empty(_bytes(tensor) // 4, np.float32)
        _read(tensor, states.ctypes.data, 0, states.nbytes)
        return states.reshape(_rows(tensor), -1)

    def wipe(self, seat: int) -> None:
        """Zero one sequence's keys and values. Each has an equal and contiguous share of every cache tensor."""
        for tensor in self._caches:
            share = _bytes(tensor) // self._seats
            _fill(tensor, 0, seat * share, share)

    def close(self) -> None:
        """After the context has been freed."""
        llama_cpp.llama_sampler_free(self._chain)

    @cached_property
    def _caches(self) -> list[int]:
        names = [f"cache_{kind}_l{layer}" for layer in range(self._layers) for kind in "kv"]
        return [tensor for name in names if (tensor := _find(self._graph, name.encode()))]

    def _on_build(self, sampler: object, context: int, graph: int, outputs: Any) -> None:
        self._graph = graph
        outputs.contents.logits = None
