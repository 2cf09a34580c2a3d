"""An ONNX graph that is built in memory and run by onnxruntime on the CPU."""

from __future__ import annotations

from typing import Any

import onnx
import onnxruntime
from numpy.typing import NDArray
from onnx import helper, numpy_helper

_OPSETS = {"": 17, "com.microsoft": 1}
_IR_VERSION = 8


def open_session(model: bytes | str, threads: int) -> Any:
    """A session with a pool of its own. The pool's threads inherit the calling thread's CPU mask."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads  # stating it also stops onnxruntime from pinning by its own rule
    options.inter_op_num_threads = 1
    options.log_severity_level = 4  # failures come as exceptions
    # The pool spins just long enough to bridge two operators, and never after a run.
    options.add_session_config_entry("session.intra_op.spin_duration_us", "200")
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    session.disable_fallback()
    session._model_bytes = None  # a second copy of the weights, kept only for that fallback
    return session


class OnnxGraph:
    """A graph under construction. Its methods take and return the names of values."""

    def __init__(self) -> None:
        opsets = [helper.make_opsetid(*each) for each in _OPSETS.items()]
        self._model = onnx.ModelProto(opset_import=opsets, ir_version=_IR_VERSION)
        self._graph = self._model.graph
        self._graph.name = "network"

    def input(self, name: str, shape: list[int | str] | None = None, *, index: bool = False) -> str:
        kind = onnx.TensorProto.INT64 if index else onnx.TensorProto.FLOAT
        self._graph.input.append(helper.make_tensor_value_info(name, kind, shape))
        return name

    def output(self, name: str) -> str:
        self._graph.output.append(helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None))
        return name

    def node(self, operator: str, *operands: str | NDArray[Any], **attributes: Any) -> str:
        names = [each if isinstance(each, str) else self._constant(each) for each in operands]
        output = f"value{len(self._graph.node)}"
        self._graph.node.append(helper.make_node(operator, names, [output], **attributes))
        return output

    def split(self, x: str, sizes: str, parts: int) -> list[str]:
        """Cut the first axis into `parts` pieces of the sizes given, which may be 0."""
        outputs = [f"value{len(self._graph.node)}_{part}" for part in range(parts)]
        self._graph.node.append(helper.make_node("Split", [x, sizes], outputs))
        return outputs

    def open(self, threads: int) -> Any:
        """Make the session, and free the graph, which holds a copy of the weights."""
        model = self._model.SerializeToString()
        del self._model, self._graph
        return open_session(model, threads)

    def _constant(self, values: NDArray[Any]) -> str:
        name = f"constant{len(self._graph.initializer)}"
        self._graph.initializer.append(numpy_helper.from_array(values, name))
        return name
