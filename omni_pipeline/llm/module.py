"""A language model as a module of a pipeline."""

from __future__ import annotations

from omni_pipeline.llm.decoder import Decoder, Feed
from omni_pipeline.llm.prefix import PrefixCache
from omni_pipeline.runtime.stage import Module


class LanguageModule(Module):
    def __init__(self, decoder: Decoder) -> None:
        self.decoder = decoder
        self.caches = [PrefixCache(decoder, seat) for seat in range(decoder.seats)]

    def warm_up(self) -> None:
        self.decoder.step([Feed(0, [0])])

    def close(self) -> None:
        self.decoder.close()
