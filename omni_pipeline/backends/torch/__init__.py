"""The builtin backend with its two decoders on torch, so that nothing of llama.cpp is needed."""

from __future__ import annotations

from typing import TYPE_CHECKING

from omni_pipeline.backends.builtin import BuiltinBackend
from omni_pipeline.backends.torch.dimensions import read_dimensions
from omni_pipeline.backends.torch.parallel.decoder import ParallelDecoder
from omni_pipeline.backends.torch.parallel.placing import place_ranks
from omni_pipeline.errors import OmniError
from omni_pipeline.llm.decoder import Decoder
from omni_pipeline.llm.tokenizer import TemplateTokenizer
from omni_pipeline.minicpm.bundle import Bundle
from omni_pipeline.runtime.placement import Placement
from omni_pipeline.settings import Settings
from omni_pipeline.weights.gguf_file import GgufFile
from omni_pipeline.weights.hf_config import SparseConfig
from omni_pipeline.weights.hf_folder import HfFolder
from omni_pipeline.weights.model_file import ModelFile

if TYPE_CHECKING:
    from omni_pipeline.backends.torch.decoder import TorchDecoder
    from omni_pipeline.backends.torch.share import Share


class TorchBackend(BuiltinBackend):
    def __init__(self, settings: Settings) -> None:
        if settings.graph_capture is None:
            settings = settings.changed({"graph_capture": settings.fixed_shapes is not False})
        super().__init__(settings)

    def llm(
        self, file: ModelFile, placement: Placement, tokens_only: bool = False
    ) -> tuple[Decoder, TemplateTokenizer]:
        """`tokens_only` changes nothing: tokens and embeddings take the same way."""
        tokenizer = _tokenizer(file)
        check_torch_llm(file, self._settings, placement.device)
        if self._settings.tensor_parallel > 1:
            return ParallelDecoder(file.path, self._settings, place_ranks(self._settings, placement)), tokenizer
        from omni_pipeline.backends.torch.share import Share

        return self.decoder(file, placement, Share()), tokenizer

    def decoder(self, file: ModelFile, placement: Placement, share: Share) -> TorchDecoder:
        """The LLM, or one rank's share of it, in this process."""
        from omni_pipeline.backends.torch.decoder import Features, TorchDecoder

        settings = self._settings
        features = Features(settings.llm_quant, sparse_config(file, settings), share)
        sizes = settings.conversations, settings.context, settings.micro_batch
        return TorchDecoder(file, self._target(placement), *sizes, features)

    def tts(self, bundle: Bundle, placement: Placement) -> Decoder:
        from omni_pipeline.backends.torch.code_decoder import CodeDecoder

        settings = self._settings
        _require_whole("tts_gpu_layers", settings.tts_gpu_layers, bundle["tts"], placement.device)
        return CodeDecoder(bundle["tts"], self._target(placement), settings.conversations, settings.micro_batch)


def sparse_config(file: ModelFile, settings: Settings) -> SparseConfig | None:
    """The model's own, or the makers' defaults if only the setting asks for sparse attention."""
    if settings.sparse_attention is False:
        return None
    return read_dimensions(file).sparse or (SparseConfig() if settings.sparse_attention else None)


def check_torch_llm(file: ModelFile, settings: Settings, device: str) -> None:
    """Refuse, from the header alone, a model or a setting that this backend cannot follow."""
    kv_heads = read_dimensions(file).kv_heads
    if settings.tensor_parallel > kv_heads:
        raise file.error(
            f"tensor_parallel is {settings.tensor_parallel}, but it has only {kv_heads} key heads to share"
        )
    if settings.llm_quant and settings.precision == "float32" and device.startswith("npu"):
        raise OmniError("on an NPU, llm_quant needs a precision of float16 or bfloat16")
    if settings.kv_cache != "f16":
        raise OmniError(f"kv_cache is {settings.kv_cache}, which needs the builtin backend")
    _require_whole("gpu_layers", settings.gpu_layers, file, device)


def _require_whole(setting: str, layers: int, file: ModelFile, device: str) -> None:
    if device != "cpu" and 0 <= layers <= file.count("blk."):
        raise OmniError(f"{setting} is {layers}, but the torch backend keeps a whole decoder on {device}: use builtin")


def _tokenizer(file: ModelFile) -> TemplateTokenizer:
    from omni_pipeline.backends.torch.hf_tokenizer import HfTokenizer
    from omni_pipeline.backends.torch.tokenizer import BpeTokenizer

    if isinstance(file, HfFolder):
        return HfTokenizer(file)
    assert isinstance(file, GgufFile)
    return BpeTokenizer(file)
