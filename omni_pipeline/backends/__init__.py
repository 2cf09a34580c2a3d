"""The libraries that compute. They know nothing of turns or queues."""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import partial

from omni_pipeline.backends.builtin import BuiltinBackend
from omni_pipeline.backends.torch import TorchBackend, check_torch_llm
from omni_pipeline.devices.ggml import check_loadable
from omni_pipeline.errors import OmniError
from omni_pipeline.minicpm.interfaces import Backend
from omni_pipeline.settings import BackendName, Settings
from omni_pipeline.weights.gguf_file import GgufFile
from omni_pipeline.weights.model_file import ModelFile

_ON_GGML = ("llm", "tts")  # in the builtin backend


class _Mixed:
    """Each module from its own stage's backend."""

    def __init__(self, backend: Callable[[str], Backend]) -> None:
        self.vision = backend("vpm").vision
        self.audio = backend("apm").audio
        self.llm = backend("llm").llm
        self.tts = backend("tts").tts
        self.flow = backend("flow").flow
        self.vocoder = backend("vocoder").vocoder


def backend_of(settings: Settings, stage: str) -> BackendName:
    return settings.stage(stage).backend or settings.backend


def own_backend(settings: Settings, stage: str) -> BuiltinBackend:
    """The backend of a stage that is not on omni."""
    if backend_of(settings, stage) == "torch":
        return TorchBackend(settings)
    if stage == "llm":
        _refuse_torch_settings(settings)
    return BuiltinBackend(settings)


def _refuse_torch_settings(settings: Settings) -> None:
    if settings.tensor_parallel > 1:
        raise OmniError("tensor_parallel needs --backend torch")
    if settings.sparse_attention:
        raise OmniError("sparse_attention needs --backend torch")


def check_llm(file: ModelFile, settings: Settings, device: str) -> None:
    """Refuse, from the header alone, an LLM that its backend cannot run on `device` with these settings."""
    if backend_of(settings, "llm") == "torch":
        check_torch_llm(file, settings, device)
    else:
        assert isinstance(file, GgufFile)
        _refuse_torch_settings(settings)
        # The copy that `llm_quant` makes suits every device, so none of this file's layers needs to.
        layers = 0 if settings.llm_quant else settings.gpu_layers
        check_loadable(file, device, layers, settings.flash_attention, settings.kv_cache)


def open_backend(settings: Settings, stages: Collection[str]) -> Backend:
    """The backend, or the mixture, that the settings name for the stages that are to run."""
    on_omni = [stage for stage in stages if backend_of(settings, stage) == "omni"]
    if not on_omni:
        return _Mixed(partial(own_backend, settings))
    if settings.conversations > 1:
        raise OmniError(f"conversations is {settings.conversations}, but the omni backend has one seat: use builtin")
    if clashes := [stage for stage in _ON_GGML if stage in stages and backend_of(settings, stage) == "builtin"]:
        raise OmniError(
            f"the {on_omni[0]} stage is on omni and the {clashes[0]} stage on builtin, but their two copies of ggml "
            f"cannot share a process: set stages.{clashes[0]}.backend to omni"
        )
    from omni_pipeline.backends.omni import OmniBackend

    omni = OmniBackend(settings)
    return _Mixed(lambda stage: omni if stage in on_omni else own_backend(settings, stage))
