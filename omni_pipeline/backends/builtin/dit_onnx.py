"""The DiT's blocks as one ONNX graph. On a CPU its products are quicker than torch's, with no Python between them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from omni_pipeline.backends.builtin.dit_torch import DitPlan, DitState, modulation
from omni_pipeline.backends.builtin.layers import Weights, attention_mask
from omni_pipeline.backends.builtin.onnx_graph import OnnxGraph

_ONE = np.ones(1, np.float32)
_CONTRIB: dict[str, Any] = {"domain": "com.microsoft"}


def _memory(tensor: Tensor) -> tuple[Any, ...]:
    """Where a contiguous tensor lies, in onnxruntime's terms."""
    return "cpu", 0, np.float32, tuple(tensor.shape), tensor.data_ptr()


class OnnxBlocks:
    """All blocks on [branch and time, width]. A cache is bound as an input and an output, and so changes in place."""

    def __init__(self, blocks: Sequence[Weights], times: Tensor, size: int) -> None:
        self._graph = graph = OnnxGraph()
        self._width = times.shape[1]
        self._size = size
        self._heads = self._width // size
        self._states: list[tuple[str, str]] = []  # for each block: keys, values and two histories
        graph.input("step", [], index=True)
        graph.input("new", ["cells", 3], index=True)
        graph.input("taps", ["rows", 3], index=True)
        graph.input("tail", [4], index=True)
        graph.input("mask", [1, 1, "frames", "slots"])
        h = graph.input("h", ["rows", self._width])
        for weights in blocks:
            parts = self._attention, self._convolution, self._mlp
            for part, tables in zip(parts, modulation(weights, times), strict=True):
                shift, gain, gate = (graph.node("Gather", table.numpy(), "step") for table in tables)
                x = part(weights, graph.node("LayerNormalization", h, gain, shift, epsilon=1e-6))
                h = graph.node("Add", h, graph.node("Mul", x, gate))
        self._result = graph.output(h)
        self._session = graph.open(torch.get_num_threads())

    def bind(self, cache: Tensor, history: Tensor) -> list[Any]:
        """A binding of one seat's memory for each ODE step."""
        bindings = []
        for step_cache, step_history in zip(cache, history.flatten(3, 4), strict=True):
            tensors: list[Tensor] = []
            for keys_and_values, histories in zip(step_cache, step_history, strict=True):
                tensors += [*keys_and_values, *histories]
            binding = self._session.io_binding()
            for (before, after), tensor in zip(self._states, tensors, strict=True):
                binding.bind_input(before, *_memory(tensor))
                binding.bind_output(after, *_memory(tensor))
            bindings.append(binding)
        return bindings

    def begin(self, state: DitState, plan: DitPlan) -> Callable[[Tensor, int], Tensor]:
        """Begin a window. The result takes its rows through all the blocks, for one ODE step."""
        new, places = plan.cache
        frames = len(new)
        visible = torch.zeros(state.cache.shape[-2], dtype=torch.bool)
        visible[: len(places)] = places >= 0
        # A convolution reads both histories and then both branches; these are each branch's rows among them.
        rows = np.hstack([np.arange(4).reshape(2, 2), 4 + np.arange(2 * frames).reshape(2, frames)])
        branch, slot, head = np.meshgrid(range(2), new.numpy(), range(self._heads), indexing="ij")
        window = {
            "new": np.stack([branch, head, slot], axis=-1).reshape(-1, 3),
            "taps": np.lib.stride_tricks.sliding_window_view(rows, 3, axis=1).reshape(-1, 3),
            "tail": rows[:, plan.tail.numpy()].ravel(),
            "mask": attention_mask(visible, frames, torch.float32).numpy()[None, None],
        }

        def run(h: Tensor, step: int) -> Tensor:
            binding = state.bindings[step]
            inputs = window | {"h": h.flatten(0, 1).numpy(), "step": np.array(step)}
            for name, values in inputs.items():
                binding.bind_cpu_input(name, values)
            result = torch.empty_like(h)
            binding.bind_output(self._result, *_memory(result.flatten(0, 1)))
            self._session.run_with_iobinding(binding)
            return result

        return run

    def _attention(self, weights: Weights, x: str) -> str:
        node = self._graph.node
        width = self._width
        query, key, value = (
            node("Reshape", self._linear(weights, f"attn.to_{name}", x, width, width), np.array([-1, self._size]))
            for name in "qkv"
        )
        query = node("Reshape", self._norm(weights, "attn.q_norm", query, self._size), np.array([2, -1, width]))
        caches = []
        for rows in (self._norm(weights, "attn.k_norm", key, self._size), value):
            before = self._graph.input(f"state{len(self._states)}", [2, self._heads, "slots", self._size])
            caches.append(self._graph.output(node("ScatterND", before, "new", rows)))
            self._states.append((before, caches[-1]))
        mixed = node("MultiHeadAttention", query, *caches, "", "", "mask", num_heads=self._heads, **_CONTRIB)
        return self._linear(weights, "attn.proj", node("Reshape", mixed, np.array([-1, width])), width, width)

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
        before = self._graph.input(f"state{len(self._states)}", [4, self._width])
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
