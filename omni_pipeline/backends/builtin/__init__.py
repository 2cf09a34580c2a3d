"""llama.cpp for the two decoders, torch for the encoders and the flow, onnxruntime for the vocoder.

Each library is imported by the first stage that needs it, after that stage's thread has been pinned.
"""

from __future__ import annotations

from functools import partial

from omni_pipeline.minicpm.bundle import Bundle
from omni_pipeline.minicpm.interfaces import AudioEncoder, Decoder, Flow, LanguageModel, VisionEncoder, Vocoder
from omni_pipeline.runtime.placement import Placement
from omni_pipeline.settings import Settings


class BuiltinBackend:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def vision(self, bundle: Bundle, placement: Placement) -> VisionEncoder:
        from omni_pipeline.backends.builtin.layers import bind
        from omni_pipeline.backends.builtin.siglip import Vpm

        return Vpm(bundle["vision"], bind(placement))

    def audio(self, bundle: Bundle, placement: Placement) -> AudioEncoder:
        from omni_pipeline.backends.builtin.layers import bind
        from omni_pipeline.backends.builtin.whisper import Apm

        return Apm(bundle["audio"], bind(placement))

    def llm(self, bundle: Bundle, placement: Placement) -> LanguageModel:
        from omni_pipeline.backends.builtin.llama import LlamaDecoder

        settings = self._settings
        return LlamaDecoder(bundle.llm, placement, settings.context, settings.gpu_layers, settings.flash_attention)

    def tts(self, bundle: Bundle, placement: Placement) -> Decoder:
        from omni_pipeline.backends.builtin.llama import LlamaDecoder
        from omni_pipeline.backends.builtin.tts_file import loadable_tts

        settings = self._settings
        file = loadable_tts(bundle["tts"])
        return LlamaDecoder(file, placement, 0, settings.tts_gpu_layers, settings.flash_attention)

    def flow(self, bundle: Bundle, placement: Placement) -> Flow:
        from omni_pipeline.backends.builtin.flow import TorchFlow
        from omni_pipeline.backends.builtin.layers import bind

        return TorchFlow(bundle, bind(placement))

    def vocoder(self, bundle: Bundle, placement: Placement) -> Vocoder:
        from omni_pipeline.backends.builtin.hift import Hift

        if placement.device == "cpu":
            from omni_pipeline.backends.builtin.onnx_ops import OnnxOps

            return Hift(bundle["hifigan2"], partial(OnnxOps, placement.threads))
        from omni_pipeline.backends.builtin.layers import bind
        from omni_pipeline.backends.builtin.torch_ops import TorchOps

        return Hift(bundle["hifigan2"], partial(TorchOps, bind(placement)))
