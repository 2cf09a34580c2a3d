"""A torch module's work as one function: one copy to the device, no wait for the host, and one copy back."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from omni_pipeline.backends.builtin.layers import Target, to_numpy
from omni_pipeline.backends.builtin.packing import Packer, Results, unpack
from omni_pipeline.errors import OmniError

log = logging.getLogger(__name__)

_TOLERANCE = 2e-3  # of a tensor's largest value: a rounding or two of float16, since a graph runs the same kernels
_ONE_CAPTURE = threading.Lock()  # a capture begins by waiting for the whole device, which would break another


class _Captured(NamedTuple):
    graph: Any
    inputs: Tensor  # the graph reads its packed arguments here, and writes `results`
    results: Results


class DeviceFunction:
    """Calls `function` with each array as a tensor, inside tuples too. It may change its own state in place.

    It returns a tensor, None, or tuples of those. `name` says whose it is in a warning, as in "the flow".

    Its graphs share their working memory, with each other and with those of the function that it stands `beside` on
    one thread. A replay may therefore overwrite another graph's results, but each call has read its own by then.
    """

    def __init__(
        self, function: Callable[..., Any], target: Target, name: str, beside: DeviceFunction | None = None
    ) -> None:
        self._function = function
        self._target = target
        self._name = name
        self._beside = beside
        self._pack = Packer(target.device)
        self._graphs: dict[Hashable, _Captured] = {}

    def __call__(self, *arguments: Any) -> Any:
        leaves = tree_leaves(arguments)
        block = self._pack(leaves)
        captured = self._graphs.get(_signature(leaves))
        results = self._run(block, arguments) if captured is None else _replay(captured, block)
        return results.read()

    @torch.no_grad()
    def capture(self, examples: Iterable[Sequence[Any]], state: Sequence[Tensor] = (), required: bool = False) -> None:
        """If the target captures, keep a graph for each example's shapes, in place of any earlier ones.

        A graph is kept only if it gives the plain path's results and leaves the same `state`. That is whatever the
        examples change in place, and it ends as it began. It is copied twice meanwhile, so pass narrow views.
        Put the largest example first: the others then fit in its memory. Call this on the thread and stream that
        will replay the graphs. Any other shape runs eagerly, as does one whose graph fails, unless it is `required`.
        """
        self._graphs.clear()
        if not self._target.capture:
            return
        before = [tensor.clone() for tensor in state]
        for arguments in examples:
            try:
                self._graphs[_signature(tree_leaves(arguments))] = self._checked_graph(arguments, state, before)
            except _UntrustedError as error:
                problem = f"the graph of {self._name} for {_describe(arguments)} {error}"
                if required:
                    raise OmniError(f"{problem}: set graph_capture=false") from error
                log.warning("%s; that step runs eagerly", problem)
            finally:
                _restore(state, before)

    @torch.no_grad()
    def _run(self, block: Tensor, arguments: Sequence[Any]) -> Results:
        inputs = unpack(block.to(self._target.device, non_blocking=True, copy=True), arguments)
        return Results(self._function(*inputs))

    def _checked_graph(self, arguments: Sequence[Any], state: Sequence[Tensor], before: list[Tensor]) -> _Captured:
        block = self._pack(tree_leaves(arguments))
        # The plain run also lets libraries set themselves up, which a capture forbids.
        wanted = self._run(block, arguments).read()
        wanted_state = [tensor.clone() for tensor in state]
        _restore(state, before)
        try:
            captured = self._record(block, arguments)
            _restore(state, before)
            captured.results.block.fill_(0xFF)  # NaN, in whatever the replay does not write
            got = _replay(captured, block).read()
        except RuntimeError as error:
            cause = str(error).partition("\n")[0]
            raise _UntrustedError(f"could not be captured on {self._target.device} ({cause})") from error
        if not all(map(_same_array, tree_leaves(got), tree_leaves(wanted))):
            raise _UntrustedError("gives other results than the plain path")
        if not all(map(_same_tensor, state, wanted_state)):
            raise _UntrustedError("leaves another state than the plain path")
        return captured

    def _record(self, block: Tensor, arguments: Sequence[Any]) -> _Captured:
        device = self._target.device
        runtime = getattr(torch, device.type)
        uploaded = block.to(device, copy=True)  # before the capture, and so outside the shared memory
        inputs = unpack(uploaded, arguments)
        graph = getattr(runtime, f"{device.type.upper()}Graph")()
        # In the default mode, a copy on any other thread would fail meanwhile.
        options = {"pool": self._pool(), "stream": runtime.current_stream(), "capture_error_mode": "thread_local"}
        with _ONE_CAPTURE, runtime.graph(graph, **options):
            results = Results(self._function(*inputs))
        return _Captured(graph, uploaded, results)

    def _pool(self) -> Any:
        """That of a graph which is kept, since a pool whose graphs have all gone cannot be used again."""
        if self._graphs:
            return next(iter(self._graphs.values())).graph.pool()
        return self._beside._pool() if self._beside else None


class _UntrustedError(Exception):
    """Why a graph is not kept."""


def _replay(captured: _Captured, block: Tensor) -> Results:
    if len(block):
        captured.inputs.copy_(block, non_blocking=True)
    captured.graph.replay()
    return captured.results


def _signature(leaves: Sequence[Any]) -> Hashable:
    """What a graph holds still: each array's shape and type, and every other value."""
    return tuple((each.shape, each.dtype) if isinstance(each, np.ndarray) else each for each in leaves)


def _describe(arguments: Sequence[Any]) -> str:
    """The arguments, less those inside tuples, and with each array as its shape."""
    outer = [each for each in arguments if not isinstance(each, tuple)]
    return str(tuple(list(each.shape) if isinstance(each, np.ndarray) else each for each in outer))


def _restore(state: Sequence[Tensor], saved: Sequence[Tensor]) -> None:
    for tensor, copy in zip(state, saved, strict=True):
        tensor.copy_(copy)


def _same_array(got: Any, wanted: Any) -> bool:
    if wanted is None or wanted.dtype.kind != "f":
        return np.array_equal(got, wanted)
    largest = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
    return np.allclose(got, wanted, rtol=0, atol=_TOLERANCE * largest, equal_nan=True)


def _same_tensor(got: Tensor, wanted: Tensor) -> bool:
    if torch.equal(got, wanted):  # as a rule it is, and then a cache need not come to the host
        return True
    return wanted.is_floating_point() and _same_array(to_numpy(got), to_numpy(wanted))
