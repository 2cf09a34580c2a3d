"""A voice as a file: the official prompt cache, which is the flow's state after it has run over a clip."""

from __future__ import annotations

import hashlib
from pathlib import Path
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import gguf

from omni_pipeline.events import Floats
from omni_pipeline.weights.gguf_file import GgufFile, write_gguf
from omni_pipeline.weights.held_file import HeldFile

VERSION = 2  # the official file's
_KEYS = "mtmd.prompt_cache."
_FLOW_KEY = "omni_pipeline.voice.flow"  # tells the weights that it was made with from any others

T = TypeVar("T")


class _Files(Protocol):
    def __getitem__(self, part: str) -> GgufFile: ...


class Voice(NamedTuple, Generic[T]):
    """A prompt cache's five tensors, or their shapes, under the file's own names."""

    spk_cb: T
    conformer_cnn_cache: T
    conformer_att_cache: T
    estimator_cnn_cache: T
    estimator_att_cache: T

    @property
    def frames(self: Voice[Any]) -> int:
        """The prompt's length, if this holds the tensors themselves."""
        return int(self.conformer_att_cache.shape[2])


def voice_shapes(bundle: _Files, steps: int, frames: int = -1) -> Voice[tuple[int, ...]]:
    encoder = bundle["encoder"]
    flow = bundle["flow_matching"]
    heads, size = encoder.expect("encoders.0.self_attn.pos_bias_u", -1, -1)
    width = flow.shape("estimator.in_proj.weight")[0]
    head = flow.shape("estimator.blocks.0.attn.q_norm.weight")[0]
    layers = steps * flow.count("estimator.blocks.")
    return Voice(
        spk_cb=bundle["flow_extra"].shape("spk_embed_affine_layer.weight")[1:],
        conformer_cnn_cache=(6, heads * size),
        conformer_att_cache=(encoder.count("encoders.") + encoder.count("up_encoders."), heads, frames, 2 * size),
        estimator_cnn_cache=(2, layers, 2, 2 * width),
        estimator_att_cache=(2, layers * width // head, frames, 2 * head),
    )


def _checked_shapes(bundle: _Files, file: GgufFile, steps: int) -> dict[str, tuple[int, ...]]:
    """Each tensor's shape by its full name, if all suit the bundle's flow."""
    frames = file.expect("prompt_cache.conformer_att_cache", -1, -1, -1, -1)[2]
    shapes = voice_shapes(bundle, steps, frames)._asdict()
    return {f"prompt_cache.{name}": file.expect(f"prompt_cache.{name}", *shape) for name, shape in shapes.items()}


def voice_tensors(bundle: _Files, file: GgufFile, steps: int) -> Voice[Floats]:
    return Voice(*(file.floats(name, *shape) for name, shape in _checked_shapes(bundle, file, steps).items()))


def voice_steps(bundle: _Files, file: GgufFile) -> int:
    """The one number of ODE steps that it serves."""
    blocks = bundle["flow_matching"].count("estimator.blocks.")
    layers = file.expect("prompt_cache.estimator_cnn_cache", 2, -1, 2, -1)[1]
    stated = file.meta.get(f"{_KEYS}n_timesteps", layers // blocks)
    if layers != stated * blocks:
        raise file.error(f"does not match the flow: {layers} cached states for {stated} steps of {blocks} blocks")
    return layers // blocks


def voice_temperature(file: GgufFile) -> float:
    return float(file.meta.get(f"{_KEYS}temperature", 1.0))


def check_voice(bundle: _Files, file: GgufFile, ode_steps: int | None) -> None:
    version = file.meta.get(f"{_KEYS}version", VERSION)
    if not isinstance(version, int) or version > VERSION:
        raise file.error(f"voice version {version} needs a newer omni_pipeline (this reads {VERSION})")
    steps = voice_steps(bundle, file)
    if ode_steps and steps != ode_steps:
        raise file.error(f"made for {steps} ODE steps, but ode_steps is {ode_steps}; see `omni-pipeline voice`")
    _checked_shapes(bundle, file, steps)
    if _FLOW_KEY in file.meta and file.meta[_FLOW_KEY] != _flow_mark(bundle):
        raise file.error("made with other flow weights; make it again with `omni-pipeline voice`")


def write_voice(path: Path, bundle: _Files, steps: int, voice: Voice[Floats]) -> None:
    writer = gguf.GGUFWriter(path, "prompt_cache")
    windows = {"pre_lookahead": 3, "chunk_main": 25, "chunk_total": 28, "up_rate": 2}
    for key, value in {"version": VERSION, "n_timesteps": steps, **windows}.items():
        writer.add_int32(_KEYS + key, value)
    writer.add_float32(f"{_KEYS}temperature", 1.0)
    writer.add_string(_FLOW_KEY, _flow_mark(bundle))
    for name, values in voice._asdict().items():
        writer.add_tensor(f"prompt_cache.{name}", values)
    write_gguf(writer)


def hold_voice(origin: Path, bundle: _Files, voice: Voice[Floats]) -> GgufFile:
    """What `write_voice` would write, in memory."""
    tensors = {f"prompt_cache.{name}": values for name, values in voice._asdict().items()}
    return HeldFile(origin, {_FLOW_KEY: _flow_mark(bundle)}, tensors)


def _flow_mark(bundle: _Files) -> str:
    return hashlib.sha256(bundle["flow_matching"].raw("estimator.in_proj.weight").tobytes()).hexdigest()[:16]
