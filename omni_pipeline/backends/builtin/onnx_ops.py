"""`hift.Ops` as an ONNX graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from omni_pipeline.backends.builtin.onnx_graph import OnnxGraph
from omni_pipeline.events import Floats


class OnnxOps:
    """Records on named [1, channels, 1, time] tensors, since only 2-D convolutions get the blocked-layout kernels."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._graph = OnnxGraph()
        self._inputs: list[str] = []

    def input(self, channels: int) -> str:
        name = f"input{len(self._inputs)}"
        self._inputs.append(name)
        return self._graph.input(name, [1, channels, 1, f"{name}_time"])

    def conv(self, x: str, weight: Floats, bias: Floats, *, stride: int, padding: int, dilation: int) -> str:
        shape = {"strides": [1, stride], "pads": [0, padding] * 2, "dilations": [1, dilation]}
        return self._graph.node("Conv", x, weight[:, :, None], bias, **shape)

    def conv_transpose(self, x: str, weight: Floats, bias: Floats, *, stride: int, padding: int) -> str:
        return self._graph.node(
            "ConvTranspose", x, weight[:, :, None], bias, strides=[1, stride], pads=[0, padding] * 2
        )

    def apply(self, name: str, *operands: str | Floats) -> str:
        return self._graph.node(name, *(each if isinstance(each, str) else each[:, None, None] for each in operands))

    def leaky_relu(self, x: str, slope: float) -> str:
        return self._graph.node("LeakyRelu", x, alpha=slope)

    def reflect_start(self, x: str) -> str:
        pads = self._graph.node("Constant", value_ints=[0, 0, 0, 1, 0, 0, 0, 0])
        return self._graph.node("Pad", x, pads, mode="reflect")

    def compile(self, output: str, examples: Sequence[Sequence[Floats]] = ()) -> Callable[..., Floats]:
        self._graph.output(output)
        session = self._graph.open(self._threads)

        def run(*inputs: Floats) -> Floats:
            feed = {name: each[None, :, None] for name, each in zip(self._inputs, inputs, strict=True)}
            return np.asarray(session.run(None, feed)[0][0, :, 0])

        return run
