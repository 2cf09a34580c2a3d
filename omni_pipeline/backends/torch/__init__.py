"""The builtin backend with its two decoders on torch, so that nothing of llama.cpp is needed."""

from __future__ import annotations

from omni_pipeline.backends.builtin import BuiltinBackend
from omni_pipeline.backends.torch.dimensions import read_dimensions
from omni_pipeline.errors import OmniError
from omni_pipeline.llm.decoder import Decoder
from omni_pipeline.llm.tokenizer import TemplateTokenizer
from omni_pipeline.minicpm.bundle import Bundle
from omni_pipeline.runtime.placement import Placement
from omni_pipeline.settings import Settings
from omni_pipeline.weights.gguf_file import GgufFile


class TorchBackend(BuiltinBackend):
    def __init__(self, settings: Settings) -> None:
        if settings.graph_capture is None:
            settings = settings.changed({"graph_capture": settings.fixed_shapes is not False})
        super().__init__(settings)

    def llm(self, file: GgufFile, placement: Placement, tokens_only: bool = False) -> tuple[Decoder, TemplateTokenizer]:
        """`tokens_only` changes nothing: neither Llama nor Qwen3 scales its embeddings."""
        from omni_pipeline.backends.torch.decoder import TorchDecoder
        from omni_pipeline.backends.torch.tokenizer import BpeTokenizer

        settings = self._settings
        tokenizer = BpeTokenizer(file)
        target = self._target(placement)
        return TorchDecoder(file, target, settings.conversations, settings.context, settings.micro_batch), tokenizer

    def tts(self, bundle: Bundle, placement: Placement) -> Decoder:
        from omni_pipeline.backends.torch.code_decoder import CodeDecoder

        settings = self._settings
        _require_whole("tts_gpu_layers", settings.tts_gpu_layers, bundle["tts"], placement.device)
        return CodeDecoder(bundle["tts"], self._target(placement), settings.conversations, settings.micro_batch)


def check_torch_llm(file: GgufFile, settings: Settings, device: str) -> None:
    """Refuse, from the header alone, a model or a setting that only llama.cpp can follow."""
    read_dimensions(file)
    if settings.llm_quant:
        raise OmniError("llm_quant needs the builtin backend: the torch backend computes on 16 or 32 bits")
    if settings.kv_cache != "f16":
        raise OmniError(f"kv_cache is {settings.kv_cache}, which needs the builtin backend")
    _require_whole("gpu_layers", settings.gpu_layers, file, device)


def _require_whole(setting: str, layers: int, file: GgufFile, device: str) -> None:
    if device != "cpu" and 0 <= layers <= file.count("blk."):
        raise OmniError(f"{setting} is {layers}, but the torch backend keeps a whole decoder on {device}: use builtin")
