"""The DiT's blocks as one ONNX graph. On a CPU its products are quicker than torch's, with no Python between them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from omni_pipeline.backends.builtin.dit_torch import modulation
from omni_pipeline.backends.builtin.layers import Weights, attention_mask
from omni_pipeline.backends.builtin.onnx_graph import OnnxGraph

_ONE = np.ones(1, np.float32)
_CONTRIB: dict[str, Any] = {"domain": "com.microsoft"}


class OnnxBlocks:
    """Rows are [branch and time, width]. Each cache is bound as an input and as an output, and so changes in place."""

    def __init__(self, blocks: Sequence[Weights], times: Tensor, size: int) -> None:
        self._graph = graph = OnnxGraph()
        self._width, self._size, self._heads = times.shape[1], size, times.shape[1] // size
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

    def use(self, cache: Tensor, history: Tensor) -> None:
        self._slots, self._bindings = cache.shape[-2], [self._session.io_binding() for _ in cache]
        for step, binding in enumerate(self._bindings):
            blocks = zip(cache[step], history[step].flatten(2, 3), strict=True)
            tensors = (each for block in blocks for pair in block for each in pair)
            for (before, after), tensor in zip(self._states, tensors, strict=True):
                place = "cpu", 0, np.float32, tuple(tensor.shape), tensor.data_ptr()
                binding.bind_input(before, *place)
                binding.bind_output(after, *place)

    def begin(self, tail: Tensor, new: Tensor, places: Tensor) -> None:
        frames, visible = len(new), torch.zeros(self._slots, dtype=torch.bool)
        visible[: len(places)] = places >= 0
        # A convolution reads both histories and then both branches; these are each branch's rows among them.
        rows = np.hstack([np.arange(4).reshape(2, 2), 4 + np.arange(2 * frames).reshape(2, frames)])
        branch, slot, head = np.meshgrid(range(2), new.numpy(), range(self._heads), indexing="ij")
        self._window = {
            "new": np.stack([branch, head, slot], axis=-1).reshape(-1, 3),
            "taps": np.lib.stride_tricks.sliding_window_view(rows, 3, axis=1).reshape(-1, 3),
            "tail": rows[:, tail.numpy()].ravel(),
            "mask": attention_mask(visible, frames, torch.float32).numpy()[None, None],
        }

    def __call__(self, h: Tensor, step: int) -> Tensor:
        binding, result = self._bindings[step], torch.empty_like(h)
        inputs = self._window | {"h": h.flatten(0, 1).numpy(), "step": np.array(step)}
        for name, values in inputs.items():
            binding.bind_cpu_input(name, values)
        binding.bind_output(self._result, "cpu", 0, np.float32, inputs["h"].shape, result.data_ptr())
        self._session.run_with_iobinding(binding)
        return result

    def _attention(self, weights: Weights, x: str) -> str:
        node, width = self._graph.node, self._width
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
        node, before = self._graph.node, self._graph.input(f"state{len(self._states)}", [4, self._width])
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
