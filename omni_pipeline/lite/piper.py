"""A Piper voice as two halves: a flow from phonemes to latent frames, and a vocoder that can run in chunks."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
import onnx.utils
from onnx import helper

from omni_pipeline.backends.builtin.onnx_graph import open_session
from omni_pipeline.events import Floats
from omni_pipeline.lite.models import Models, read_json, reading

FRAME_SAMPLES = 256
_CUT = "/dec/conv_pre/Conv"  # the vocoder's first node
_CONTEXT = 12  # frames on each side, which cover the vocoder's receptive field
_FIRST_CHUNK = 40  # frames: 0.5 s, so that speech starts soon
_CHUNK = 160  # 1.9 s
_NOISE = 1 << 20  # values for each draw: enough for a minute of speech


def _half(path: Path, *, vocoder: bool) -> onnx.ModelProto:
    """The voice's graph up to its latent frames, or from them on."""
    model = onnx.load(path)
    latent = next(node.input[0] for node in model.graph.node if node.name == _CUT)
    model.graph.value_info.append(helper.make_tensor_value_info(latent, onnx.TensorProto.FLOAT, [1, None, None]))
    extractor = onnx.utils.Extractor(model)
    if vocoder:
        return extractor.extract_model([latent], [each.name for each in model.graph.output])
    return extractor.extract_model([each.name for each in model.graph.input], [latent])


def _take_noise_as_input(graph: onnx.GraphProto) -> list[str]:
    """Replace each random node by the start of a new input, so that the seed decides the sound."""
    nodes = []
    names: list[str] = []
    for node in graph.node:
        if node.op_type != "RandomNormalLike":
            nodes.append(node)
            continue
        name = f"noise{len(names)}"
        names.append(name)
        graph.input.append(helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [None]))
        nodes += [
            helper.make_node("Constant", [], [f"{name}_start"], value_ints=[0]),
            helper.make_node("Shape", node.input, [f"{name}_shape"]),
            helper.make_node("ReduceProd", [f"{name}_shape"], [f"{name}_size"]),
            helper.make_node("Slice", [name, f"{name}_start", f"{name}_size"], [f"{name}_used"]),
            helper.make_node("Reshape", [f"{name}_used", f"{name}_shape"], node.output),
        ]
    replaced = onnx.GraphProto(node=nodes)
    del graph.node[:]
    graph.node.extend(replaced.node)
    return names


class PiperFlow:
    def __init__(self, models: Models, threads: int, rng: np.random.Generator) -> None:
        config = read_json(models["voice_config"])
        self._ids = config["phoneme_id_map"]
        self._scales = np.array(
            [config["inference"][key] for key in ("noise_scale", "length_scale", "noise_w")], np.float32
        )
        with reading(models["voice"]):
            model = _half(models["voice"], vocoder=False)
            self._noises = _take_noise_as_input(model.graph)
            self._session = open_session(model.SerializeToString(), threads)
        self._table = rng.standard_normal(2 * _NOISE, np.float32)

    def __call__(self, phonemes: str, rng: np.random.Generator) -> Floats:
        """IPA phonemes -> [channels, frames]"""
        sequence: list[int] = []
        for symbol in f"^{phonemes}":  # ^ marks the start, _ follows each symbol, and $ marks the end
            if symbol in self._ids:
                sequence += self._ids[symbol] + self._ids["_"]
        sequence += self._ids["$"]
        feed = {"input": np.array([sequence]), "input_lengths": np.array([len(sequence)]), "scales": self._scales}
        feed |= {name: self._table[rng.integers(_NOISE) :][:_NOISE] for name in self._noises}
        return np.asarray(self._session.run(None, feed)[0][0])


class PiperVocoder:
    def __init__(self, models: Models, threads: int) -> None:
        with reading(models["voice"]):
            model = _half(models["voice"], vocoder=True)
            self._session = open_session(model.SerializeToString(), threads)
        self._input = self._session.get_inputs()[0].name
        self._channels = next(each.dims[1] for each in model.graph.initializer if each.name == "dec.conv_pre.weight")

    def warm_up(self) -> None:
        self(np.zeros((self._channels, _CHUNK + 2 * _CONTEXT), np.float32))

    def __call__(self, latent: Floats) -> Floats:
        return np.asarray(self._session.run(None, {self._input: np.ascontiguousarray(latent[None])})[0]).ravel()

    def chunks(self, latent: Floats, hurry: bool) -> Iterator[tuple[Floats, bool]]:
        """The samples of the whole in pieces, each with whether it is the last."""
        frames = latent.shape[1]
        start = 0
        size = _FIRST_CHUNK if hurry else _CHUNK
        while start < frames:
            end = min(start + size, frames)
            lead = min(start, _CONTEXT)
            samples = self(latent[:, start - lead : end + _CONTEXT])
            yield samples[lead * FRAME_SAMPLES : (lead + end - start) * FRAME_SAMPLES], end == frames
            start = end
            size = _CHUNK
