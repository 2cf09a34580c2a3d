"""The five Token2Wav files. Their sound is noise, but every part of the networks moves it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from omni_pipeline.conformance.seeded.seeded_file import F32, SeededFile
from omni_pipeline.minicpm.bundle import END_CODE, FILES, MEL_BINS

_HEAD = 64
_SPEAKER = 192
_SPECTRUM = 18


@dataclass(frozen=True)
class Token2WavSize:
    width: int
    token_layers: int
    frame_layers: int
    blocks: int
    steps: int
    prompt_frames: int


def token2wav_files(size: Token2WavSize) -> Iterator[tuple[str, SeededFile]]:
    for fill in (_encoder, _flow_matching, _flow_extra, _hifigan2, _prompt_cache):
        name = fill.__name__.lstrip("_")
        file = SeededFile("", name)
        file.meta.kv_data[0].clear()  # a loader cannot count on general.architecture in these files
        fill(file, size)
        yield FILES[name], file


def _layer(file: SeededFile, name: str, *shape: int, gain: float = 1.0) -> None:
    """A linear or convolution layer that multiplies its input's deviation by `gain`."""
    file.add(f"{name}.weight", shape, F32, gain / math.sqrt(math.prod(shape[1:])))
    file.add(f"{name}.bias", shape[:1], F32, 0.1)


def _encoder(file: SeededFile, size: Token2WavSize) -> None:
    width = size.width
    for prefix, layers in (("", size.token_layers), ("up_", size.frame_layers)):
        _layer(file, f"{prefix}embed.out.0", width, width)
        # The model multiplies this norm's output by sqrt(width); a gain of 1 would drown the layers.
        file.rms_norm(f"{prefix}embed.out.1", width, width**-0.5)
        file.add(f"{prefix}embed.out.1.bias", (width,), F32, 0.1 * width**-0.5)
        for name in (f"{prefix}encoders.{n}" for n in range(layers)):
            for bias in "uv":
                file.add(f"{name}.self_attn.pos_bias_{bias}", (width // _HEAD, _HEAD), F32, 0.3)
            for part, gain in (("q", 1.4), ("k", 1.2), ("v", 1.0), ("out", 0.9)):
                _layer(file, f"{name}.self_attn.linear_{part}", width, width, gain=gain)
            file.matrix(f"{name}.self_attn.linear_pos", width, width, 1.4, F32)
            _layer(file, f"{name}.feed_forward.w_1", 4 * width, width)
            _layer(file, f"{name}.feed_forward.w_2", width, 4 * width, gain=0.8)
            file.layer_norm(f"{name}.norm_ff", width)
            file.layer_norm(f"{name}.norm_mha", width)
    file.layer_norm("after_norm", width)
    for name, kernel in (("pre_lookahead_layer.conv1", 4), ("pre_lookahead_layer.conv2", 3), ("up_layer.conv", 5)):
        _layer(file, name, width, width, kernel)


def _flow_matching(file: SeededFile, size: Token2WavSize) -> None:
    width = size.width
    _layer(file, "estimator.t_embedder.mlp.0", width, 256, gain=1.5)
    _layer(file, "estimator.t_embedder.mlp.2", width, width, gain=1.5)
    _layer(file, "estimator.in_proj", width, 4 * MEL_BINS)
    for name in (f"estimator.blocks.{n}" for n in range(size.blocks)):
        for part in ("to_q", "to_k", "to_v", "proj"):
            _layer(file, f"{name}.attn.{part}", width, width)
        file.layer_norm(f"{name}.attn.q_norm", _HEAD)
        file.layer_norm(f"{name}.attn.k_norm", _HEAD)
        _layer(file, f"{name}.mlp.fc1", 4 * width, width)
        _layer(file, f"{name}.mlp.fc2", width, 4 * width)
        _layer(file, f"{name}.conv.block.1", width, width, 3)
        file.layer_norm(f"{name}.conv.block.3", width)
        _layer(file, f"{name}.conv.block.6", width, width, 3)
        _layer(file, f"{name}.adaLN_modulation.1", 9 * width, width, gain=0.45)
    _layer(file, "estimator.final_layer.adaLN_modulation.1", 2 * width, width, gain=0.3)
    _layer(file, "estimator.final_layer.linear", MEL_BINS, width)


def _flow_extra(file: SeededFile, size: Token2WavSize) -> None:
    file.add("input_embedding.weight", (END_CODE, size.width), F32, 1.0)
    _layer(file, "spk_embed_affine_layer", MEL_BINS, _SPEAKER, gain=0.5 * math.sqrt(_SPEAKER))
    _layer(file, "encoder_proj", MEL_BINS, size.width, gain=2.0)


def _hifigan2(file: SeededFile, size: Token2WavSize) -> None:
    def residual_block(name: str, channels: int, kernel: int) -> None:
        for index in range(3):
            for half, gain in ((1, 0.8), (2, 0.4)):
                _layer(file, f"{name}.convs{half}.{index}", channels, channels, kernel, gain=gain)
                file.add(f"{name}.activations{half}.{index}.alpha", (channels,), F32, 0.2, mean=1.0)

    width = size.width
    _layer(file, "m_source.l_linear", 1, 9, gain=2.0)
    _layer(file, "conv_pre", width, MEL_BINS, 7, gain=0.5)
    for stage, (stride, up, down, source) in enumerate(((8, 16, 30, 7), (5, 11, 6, 7), (3, 7, 1, 11))):
        wide, narrow = width >> stage, width >> (stage + 1)
        file.add(f"ups.{stage}.weight", (wide, narrow, up), F32, 0.8 / math.sqrt(wide * up / stride))
        file.add(f"ups.{stage}.bias", (narrow,), F32, 0.1)
        _layer(file, f"source_downs.{stage}", narrow, _SPECTRUM, down)
        residual_block(f"source_resblocks.{stage}", narrow, source)
        for index, kernel in enumerate((3, 7, 11)):
            residual_block(f"resblocks.{3 * stage + index}", narrow, kernel)
    _layer(file, "conv_post", _SPECTRUM, width >> 3, 7, gain=0.2)
    for index in range(0, 10, 2):
        _layer(file, f"f0_predictor.condnet.{index}", width, width if index else MEL_BINS, 3)
    _layer(file, "f0_predictor.classifier", 1, width, gain=100.0)  # Hz: mostly voiced, sometimes not


def _prompt_cache(file: SeededFile, size: Token2WavSize) -> None:
    windows = {"pre_lookahead": 3, "chunk_main": 25, "chunk_total": 28, "up_rate": 2}
    keys = {"version": 2, "n_timesteps": size.steps, **windows}
    for key, value in keys.items():
        file.meta.add_int32(f"mtmd.prompt_cache.{key}", value)
    file.meta.add_float32("mtmd.prompt_cache.temperature", 1.0)
    slots = size.steps * size.blocks
    heads = size.width // _HEAD
    layers = size.token_layers + size.frame_layers
    file.add("prompt_cache.spk_cb", (_SPEAKER,), F32, 1.0)
    file.add("prompt_cache.conformer_cnn_cache", (6, size.width), F32, 1.0)
    file.add("prompt_cache.conformer_att_cache", (layers, heads, size.prompt_frames, 2 * _HEAD), F32, 1.0)
    file.add("prompt_cache.estimator_cnn_cache", (2, slots, 2, 2 * size.width), F32, 1.0)
    file.add("prompt_cache.estimator_att_cache", (2, slots * heads, size.prompt_frames, 2 * _HEAD), F32, 1.0)
