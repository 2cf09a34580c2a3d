"""The six modules on the user's llama.cpp-omni build, through a C shim of our own."""

from __future__ import annotations

from functools import cached_property

from omni_pipeline.backends.builtin.tts_file import loadable_tts, tts_settings
from omni_pipeline.backends.omni.build import find_build
from omni_pipeline.backends.omni.decoder import OmniDecoder
from omni_pipeline.backends.omni.encoders import OmniAudio, OmniVision
from omni_pipeline.backends.omni.library import Library
from omni_pipeline.backends.omni.token2wav import OmniFlow, OmniVocoder
from omni_pipeline.minicpm.bundle import Bundle
from omni_pipeline.runtime.placement import Placement
from omni_pipeline.settings import Settings
from omni_pipeline.weights.gguf_file import GgufFile


class OmniBackend:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._build = find_build(settings)
        self._shim = self._build.shim()  # now, so that a fault shows before any weights load

    @cached_property
    def _library(self) -> Library:
        """Loaded by the first stage that needs it, once the devices have been set up and that thread is pinned."""
        return Library(self._build, self._shim)

    def vision(self, bundle: Bundle, placement: Placement) -> OmniVision:
        return OmniVision(self._library, bundle["vision"], placement)

    def audio(self, bundle: Bundle, placement: Placement) -> OmniAudio:
        return OmniAudio(self._library, bundle["audio"], placement)

    def llm(self, file: GgufFile, placement: Placement) -> tuple[OmniDecoder, OmniDecoder]:
        decoder = OmniDecoder(self._library, file, placement, self._settings)
        return decoder, decoder  # the shim tokenizes through the same handle

    def tts(self, bundle: Bundle, placement: Placement) -> OmniDecoder:
        return OmniDecoder(self._library, loadable_tts(bundle["tts"]), placement, tts_settings(self._settings))

    def flow(self, bundle: Bundle, placement: Placement) -> OmniFlow:
        return OmniFlow(self._library, bundle, placement)

    def vocoder(self, bundle: Bundle, placement: Placement) -> OmniVocoder:
        return OmniVocoder(self._library, bundle["hifigan2"], placement)
