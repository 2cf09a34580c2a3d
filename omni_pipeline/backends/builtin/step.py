"""One step of a torch module: arrays go to the device, nothing waits for the host, and one array comes back."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from omni_pipeline.backends.builtin.layers import Target, to_numpy
from omni_pipeline.errors import OmniError
from omni_pipeline.events import Floats


class _Captured(NamedTuple):
    graph: Any
    inputs: list[Any]  # the graph reads its inputs from these tensors, and writes `output`
    output: Tensor


def _shape(arguments: Sequence[Any]) -> Hashable:
    return tuple(each.shape if isinstance(each, np.ndarray) else each for each in arguments)


class Step:
    """`function` gets each array as a tensor, and any other argument as it is. It may change its own state in place.

    If the target captures, each of `examples` is run once and captured, here on the thread and stream that
    will replay it. Arguments of any other shape run eagerly.
    """

    def __init__(self, function: Callable[..., Tensor], target: Target, examples: Iterable[Sequence[Any]] = ()) -> None:
        self._function, self._device = function, target.device
        self._graphs = {_shape(each): self._capture(each) for each in examples} if target.capture else {}

    @torch.no_grad()
    def __call__(self, *arguments: Any) -> Floats:
        captured = self._graphs.get(_shape(arguments))
        if captured is None:
            return to_numpy(self._function(*self._upload(arguments)))
        for tensor, array in zip(captured.inputs, arguments, strict=True):
            if isinstance(array, np.ndarray):
                tensor.copy_(torch.from_numpy(array), non_blocking=True)
        captured.graph.replay()
        return to_numpy(captured.output).copy()

    def _upload(self, arguments: Sequence[Any]) -> list[Any]:
        return [
            torch.from_numpy(each).to(self._device, non_blocking=True) if isinstance(each, np.ndarray) else each
            for each in arguments
        ]

    @torch.no_grad()
    def _capture(self, arguments: Sequence[Any]) -> _Captured:
        kind = self._device.type
        runtime, inputs = getattr(torch, kind), self._upload(arguments)
        to_numpy(self._function(*inputs))  # libraries set themselves up on first use, which a capture forbids
        graph = getattr(runtime, f"{kind.upper()}Graph")()
        try:
            # In the default mode, a copy on any other thread would fail meanwhile.
            with runtime.graph(graph, stream=runtime.current_stream(), capture_error_mode="thread_local"):
                output = self._function(*inputs)
        except RuntimeError as error:
            raise OmniError(f"graph capture failed on {self._device} ({error}); set graph_capture=false") from error
        return _Captured(graph, inputs, output)
