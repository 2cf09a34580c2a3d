"""llama.cpp for the two decoders, torch for the encoders and the flow, onnxruntime for the vocoder.

Each library is imported by the first stage that needs it, after that stage's thread has been pinned.
"""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from omni_pipeline.backends.builtin.tts_file import loadable_tts, tts_settings
from omni_pipeline.llm.decoder import Decoder
from omni_pipeline.llm.tokenizer import TemplateTokenizer
from omni_pipeline.minicpm.bundle import Bundle
from omni_pipeline.minicpm.interfaces import AudioEncoder, Flow, VisionEncoder, Vocoder
from omni_pipeline.runtime.placement import Placement
from omni_pipeline.settings import Settings
from omni_pipeline.weights.gguf_file import GgufFile
from omni_pipeline.weights.model_file import ModelFile

if TYPE_CHECKING:
    from omni_pipeline.backends.builtin.layers import Target

# onnxruntime's own builds upload usage events and keep a device identifier, unless this is set before they load.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


class BuiltinBackend:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def vision(self, bundle: Bundle, placement: Placement) -> VisionEncoder:
        from omni_pipeline.backends.builtin.siglip import Vpm

        return Vpm(bundle["vision"], self._target(placement))

    def audio(self, bundle: Bundle, placement: Placement) -> AudioEncoder:
        from omni_pipeline.backends.builtin.whisper import Apm

        return Apm(bundle["audio"], self._target(placement), self._settings.conversations)

    def llm(
        self, file: ModelFile, placement: Placement, tokens_only: bool = False
    ) -> tuple[Decoder, TemplateTokenizer]:
        from omni_pipeline.backends.builtin.llama import LlamaDecoder
        from omni_pipeline.backends.builtin.llama_tokenizer import LlamaTokenizer

        assert isinstance(file, GgufFile)
        decoder = LlamaDecoder(file, placement, self._settings, tokens_only)
        return decoder, LlamaTokenizer(file, decoder.model)

    def tts(self, bundle: Bundle, placement: Placement) -> Decoder:
        from omni_pipeline.backends.builtin.llama import LlamaDecoder

        return LlamaDecoder(loadable_tts(bundle["tts"]), placement, tts_settings(self._settings))

    def flow(self, bundle: Bundle, placement: Placement) -> Flow:
        from omni_pipeline.backends.builtin.flow import TorchFlow

        return TorchFlow(bundle, self._target(placement), self._settings.conversations)

    def vocoder(self, bundle: Bundle, placement: Placement) -> Vocoder:
        from omni_pipeline.backends.builtin.hift import Hift
        from omni_pipeline.backends.builtin.onnx_ops import OnnxOps

        if placement.device == "cpu" and not self._settings.fixed_shapes:
            return Hift(bundle["hifigan2"], OnnxOps(placement.threads), OnnxOps(placement.threads))
        from omni_pipeline.backends.builtin.torch_ops import TorchOps

        target = self._target(placement)
        return Hift(bundle["hifigan2"], OnnxOps(placement.threads), TorchOps(target))

    def _target(self, placement: Placement) -> Target:
        import torch

        from omni_pipeline.backends.builtin.layers import Target, bind

        settings, on_device = self._settings, placement.device != "cpu"
        precision = settings.precision or ("float16" if on_device else "float32")
        fixed = on_device if settings.fixed_shapes is None else settings.fixed_shapes
        return Target(bind(placement), getattr(torch, precision), fixed, bool(settings.graph_capture) and on_device)
