"""`hift.Ops` as an ONNX graph, built in memory and run by onnxruntime on the CPU."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from omni_pipeline.events import Floats

_OPSET, _IR_VERSION = 17, 8


def open_session(model: bytes | str, threads: int) -> Any:
    """A session with a pool of its own. The pool's threads inherit the calling thread's CPU mask."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads  # stating it also stops onnxruntime from pinning by its own rule
    options.inter_op_num_threads = 1
    options.log_severity_level = 4  # failures come as exceptions
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


class OnnxOps:
    """Values are names of [1, channels, 1, time] tensors: only 2-D convolutions get the blocked-layout kernels."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._graph = onnx.GraphProto(name="network")

    def input(self, channels: int) -> str:
        name = f"input{len(self._graph.input)}"
        shape: list[int | str] = [1, channels, 1, f"{name}_time"]
        self._graph.input.append(helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape))
        return name

    def conv(self, x: str, weight: Floats, bias: Floats, *, stride: int, padding: int, dilation: int) -> str:
        shape = {"strides": [1, stride], "pads": [0, padding] * 2, "dilations": [1, dilation]}
        return self._node("Conv", x, weight[:, :, None], bias, **shape)

    def conv_transpose(self, x: str, weight: Floats, bias: Floats, *, stride: int, padding: int) -> str:
        return self._node("ConvTranspose", x, weight[:, :, None], bias, strides=[1, stride], pads=[0, padding] * 2)

    def apply(self, name: str, *operands: str | Floats) -> str:
        return self._node(name, *(each if isinstance(each, str) else each[:, None, None] for each in operands))

    def leaky_relu(self, x: str, slope: float) -> str:
        return self._node("LeakyRelu", x, alpha=slope)

    def reflect_start(self, x: str) -> str:
        pads = self._node("Constant", value_ints=[0, 0, 0, 1, 0, 0, 0, 0])
        return self._node("Pad", x, pads, mode="reflect")

    def compile(self, output: str, examples: Sequence[Sequence[Floats]] = ()) -> Callable[..., Floats]:
        self._graph.output.append(helper.make_tensor_value_info(output, onnx.TensorProto.FLOAT, None))
        model = helper.make_model(self._graph, opset_imports=[helper.make_opsetid("", _OPSET)], ir_version=_IR_VERSION)
        session = open_session(model.SerializeToString(), self._threads)
        names = [each.name for each in self._graph.input]

        def run(*inputs: Floats) -> Floats:
            feed = {name: each[None, :, None] for name, each in zip(names, inputs, strict=True)}
            return np.asarray(session.run(None, feed)[0][0, :, 0])

        return run

    def _node(self, operator: str, *operands: str | Floats, **attributes: Any) -> str:
        names = [each if isinstance(each, str) else self._constant(each) for each in operands]
        output = f"value{len(self._graph.node)}"
        self._graph.node.append(helper.make_node(operator, names, [output], **attributes))
        return output

    def _constant(self, values: Floats) -> str:
        name = f"constant{len(self._graph.initializer)}"
        self._graph.initializer.append(numpy_helper.from_array(values, name))
        return name
