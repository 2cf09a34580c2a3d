"""The DiT's blocks as one ONNX graph. On a CPU its products are quicker than torch's, with no Python between them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from omni_pipeline.backends.builtin.dit_torch import DitPlan, DitState, modulation
from omni_pipeline.backends.builtin.layers import Weights, attention_mask, hiding_bias
from omni_pipeline.backends.builtin.onnx_graph import OnnxGraph
from omni_pipeline.backends.builtin.seat_caches import SeatCaches

_ONE = np.ones(1, np.float32)
_CONTRIB: dict[str, Any] = {"domain": "com.microsoft"}


def _memory(tensor: Tensor) -> tuple[Any, ...]:
    """Where a contiguous tensor lies, in onnxruntime's terms."""
    return "cpu", 0, np.float32, tuple(tensor.shape), tensor.data_ptr()


class OnnxBlocks:
    """All blocks on [row, width]. A cache is bound as an input and an output, and so changes in place.

    Each seat has attention nodes of its own, which get no rows while it is not in the batch.
    """

    def __init__(self, blocks: Sequence[Weights], times: Tensor, size: int, seats: int) -> None:
        self._seats = seats
        self._graph = graph = OnnxGraph()
        self._width = times.shape[1]
        self._size = size
        self._heads = self._width // size
        self._states: list[tuple[str, str]] = []  # for each block: each seat's keys and values, and two histories
        graph.input("step", [], index=True)
        graph.input("taps", ["rows", 3], index=True)
        graph.input("tail", [4 * seats], index=True)
        graph.input("sizes", [seats], index=True)
        for seat in range(seats):
            graph.input(f"new{seat}", [f"rows{seat}", self._heads, 3], index=True)
            graph.input(f"mask{seat}", [1, 1, f"frames{seat}", f"slots{seat}"])
        h = graph.input("h", ["rows", self._width])
        for weights in blocks:
            parts = self._attention, self._convolution, self._mlp
            for part, tables in zip(parts, modulation(weights, times), strict=True):
                shift, gain, gate = (graph.node("Gather", table.numpy(), "step") for table in tables)
                x = part(weights, graph.node("LayerNormalization", h, gain, shift, epsilon=1e-6))
                h = graph.node("Add", h, graph.node("Mul", x, gate))
        self._result = graph.output(h)
        self._session = graph.open(torch.get_num_threads())

    def bind(self, caches: SeatCaches, history: Tensor) -> list[Any]:
        """A binding of every seat's memory for each ODE step."""
        bindings = []
        for step, step_history in enumerate(history):
            tensors: list[Tensor] = []
            for layer, histories in enumerate(step_history, step * len(step_history)):
                for view in caches.views:
                    tensors += view[layer].unbind()
                tensors += histories.unbind()
            binding = self._session.io_binding()
            for (before, after), tensor in zip(self._states, tensors, strict=True):
                binding.bind_input(before, *_memory(tensor))
                binding.bind_output(after, *_memory(tensor))
            bindings.append(binding)
        return bindings

    def begin(self, state: DitState, plan: DitPlan) -> Callable[[Tensor, int], Tensor]:
        """Begin a batch, whose seats are in order. The result takes its rows through all the blocks, for one step."""
        sizes = np.zeros(self._seats, np.int64)
        batch = {"taps": plan.convolution.taps.numpy(), "tail": plan.convolution.tail.numpy(), "sizes": sizes}
        planned = {seat: (new[0], places[0]) for seat, new, places in plan.caches}
        nothing = torch.empty(0, dtype=torch.int64)
        for seat, view in enumerate(state.caches.views):
            new, places = planned.get(seat, (nothing, nothing))
            visible = torch.zeros(view.shape[-2], dtype=torch.bool)
            visible[: len(places)] = places >= 0
            branch, slot, head = np.meshgrid(range(2), new.numpy(), range(self._heads), indexing="ij")
            sizes[seat] = 2 * len(new)
            batch[f"new{seat}"] = np.stack([branch, head, slot], axis=-1).reshape(-1, self._heads, 3)
            batch[f"mask{seat}"] = attention_mask(hiding_bias(visible, torch.float32), len(new)).numpy()[None, None]

        def run(h: Tensor, step: int) -> Tensor:
            binding = state.bindings[step]
            inputs = batch | {"h": h.numpy(), "step": np.array(step)}
            for name, values in inputs.items():
                binding.bind_cpu_input(name, values)
            result = torch.empty_like(h)
            binding.bind_output(self._result, *_memory(result))
            self._session.run_with_iobinding(binding)
            return result

        return run

    def _attention(self, weights: Weights, x: str) -> str:
        node = self._graph.node
        width = self._width
        heads = np.array([-1, self._heads, self._size])
        query, key, value = (
            node("Reshape", self._linear(weights, f"attn.to_{name}", x, width, width), heads) for name in "qkv"
        )
        query = self._norm(weights, "attn.q_norm", query, self._size)
        key = self._norm(weights, "attn.k_norm", key, self._size)
        if self._seats == 1:
            mixed = self._attend(0, query, key, value)
        else:
            by_seat = zip(*(self._graph.split(rows, "sizes", self._seats) for rows in (query, key, value)), strict=True)
            mixed = node("Concat", *(self._attend(seat, *rows) for seat, rows in enumerate(by_seat)), axis=0)
        return self._linear(weights, "attn.proj", mixed, width, width)

    def _attend(self, seat: int, query: str, key: str, value: str) -> str:
        node = self._graph.node
        caches = []
        for rows in (key, value):
            before = self._graph.input(f"state{len(self._states)}", [2, self._heads, f"slots{seat}", self._size])
            caches.append(self._graph.output(node("ScatterND", before, f"new{seat}", rows)))
            self._states.append((before, caches[-1]))
        query = node("Reshape", query, np.array([2, -1, self._width]))
        mixed = node("MultiHeadAttention", query, *caches, "", "", f"mask{seat}", num_heads=self._heads, **_CONTRIB)
        return node("Reshape", mixed, np.array([-1, self._width]))

    def _convolution(self, weights: Weights, x: str) -> str:
        node = self._graph.node
        x = self._norm(weights, "conv.block.3", self._causal(weights, "conv.block.1", x), self._width)
        grown = node("Add", node("Exp", x), _ONE)  # Mish is x - 2x / (1 + (1 + e^x)^2)
        x = node("Sub", x, node("Div", node("Add", x, x), node("Add", node("Mul", grown, grown), _ONE)))
        return self._causal(weights, "conv.block.6", x)

    def _mlp(self, weights: Weights, x: str) -> str:
        wide = self._graph.node("FastGelu", self._linear(weights, "mlp.fc1", x, -1, self._width), **_CONTRIB)
        return self._linear(weights, "mlp.fc2", wide, self._width, -1)

    def _causal(self, weights: Weights, name: str, x: str) -> str:
        node = self._graph.node
        before = self._graph.input(f"state{len(self._states)}", [4 * self._seats, self._width])
        joined = node("Concat", before, x, axis=0)
        self._states.append((before, self._graph.output(node("Gather", joined, "tail"))))
        weight, bias = weights.pair(name, self._width, self._width, 3)
        taps = node("Flatten", node("Gather", joined, "taps"))
        return node("Gemm", taps, weight.transpose(1, 2).flatten(1).numpy(), bias.numpy(), transB=1)

    def _linear(self, weights: Weights, name: str, x: str, *shape: int) -> str:
        return self._graph.node("Gemm", x, *(each.numpy() for each in weights.pair(name, *shape)), transB=1)

    def _norm(self, weights: Weights, name: str, x: str, width: int) -> str:
        gain, bias = weights.pair(name, width)
        return self._graph.node("LayerNormalization", x, gain.numpy(), bias.numpy(), epsilon=1e-5)
