"""A torch module's work as one function: arrays go to the device, nothing waits for the host, and one comes back."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from omni_pipeline.backends.builtin.layers import Target, to_numpy
from omni_pipeline.errors import OmniError
from omni_pipeline.events import Floats


class _Captured(NamedTuple):
    graph: Any
    inputs: list[Any]  # the graph reads its inputs from these tensors, and writes `output`
    output: Tensor


def _signature(arguments: Sequence[Any]) -> Hashable:
    """What a graph holds still: each array's shape, and every other value."""
    return tuple(each.shape if isinstance(each, np.ndarray) else each for each in tree_leaves(arguments))


class DeviceFunction:
    """Calls `function` with each array as a tensor, inside tuples too. It may change its own state in place."""

    def __init__(self, function: Callable[..., Tensor], target: Target) -> None:
        self._function = function
        self._target = target
        self._graphs: dict[Hashable, _Captured] = {}

    def capture(self, examples: Iterable[Sequence[Any]]) -> None:
        """If the target captures, run each example once and keep it as a graph, in place of any earlier ones.

        Call this on the thread and stream that will replay them. Arguments of any other shape run eagerly.
        """
        self._graphs.clear()
        if self._target.capture:
            for arguments in examples:
                self._graphs[_signature(arguments)] = self._record(arguments)

    @torch.no_grad()
    def __call__(self, *arguments: Any) -> Floats:
        captured = self._graphs.get(_signature(arguments))
        if captured is None:
            return to_numpy(self._function(*self._upload(arguments)))
        for tensor, array in zip(captured.inputs, tree_leaves(arguments), strict=True):
            if isinstance(array, np.ndarray):
                tensor.copy_(torch.from_numpy(array), non_blocking=True)
        captured.graph.replay()
        return to_numpy(captured.output).copy()

    def _upload(self, arguments: Sequence[Any]) -> Any:
        device = self._target.device
        return tree_map_only(np.ndarray, lambda array: torch.from_numpy(array).to(device, non_blocking=True), arguments)

    @torch.no_grad()
    def _record(self, arguments: Sequence[Any]) -> _Captured:
        device = self._target.device
        runtime = getattr(torch, device.type)
        inputs = self._upload(arguments)
        to_numpy(self._function(*inputs))  # libraries set themselves up on first use, which a capture forbids
        graph = getattr(runtime, f"{device.type.upper()}Graph")()
        try:
            # In the default mode, a copy on any other thread would fail meanwhile.
            with runtime.graph(graph, stream=runtime.current_stream(), capture_error_mode="thread_local"):
                output = self._function(*inputs)
        except RuntimeError as error:
            raise OmniError(f"graph capture failed on {device} ({error}); set graph_capture=false") from error
        return _Captured(graph, tree_leaves(inputs), output)
