"""What MiniCPM-o needs from a backend. A backend only computes; arrays cross as float32 numpy.

A network with a cache has one in each seat, and a seat appears at most once in a call.
A network that holds native memory has a `close`, which is called last.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from omni_pipeline.events import Floats
from omni_pipeline.llm.decoder import Decoder
from omni_pipeline.llm.tokenizer import Tokenizer
from omni_pipeline.minicpm.bundle import Bundle
from omni_pipeline.runtime.placement import Placement
from omni_pipeline.weights.gguf_file import GgufFile


class AudioChunk(NamedTuple):
    seat: int
    mel: Floats  # [80, frames]
    lead: int  # this many positions after the convolutions, and the last one, are only context


class CodeWindow(NamedTuple):
    seat: int
    codes: Sequence[int]  # look-ahead included
    noise: Floats  # the ODE's starting point, [80, T]
    final: bool


class VisionEncoder(Protocol):
    def encode(self, pixels: Floats) -> Floats:
        """Normalised [3, height, width] in whole patches -> [queries, LLM width]."""


class AudioEncoder(Protocol):
    def stream(self, chunks: Sequence[AudioChunk]) -> list[Floats]:
        """Each chunk attends to its seat's cache and joins it, and gives [10, LLM width]."""

    def clip(self, mel: Floats) -> Floats:
        """Up to 30 s under the block mask, in no seat: [80, frames] -> [n, LLM width]."""

    def clear(self, seat: int) -> None:
        """Empty the seat's cache."""


class Flow(Protocol):
    def run(self, windows: Sequence[CodeWindow]) -> list[Floats]:
        """Each window's mel, [80, T]."""

    def clear(self, seat: int) -> None:
        """Return to the seat's voice."""

    def use(self, seat: int, voice: GgufFile) -> None:
        """Give the seat another prompt cache, and clear it. It has the same ODE steps, and any number of frames."""


class Vocoder(Protocol):
    def run(self, mel: Floats, noise: Floats, source_tail: Floats) -> tuple[Floats, Floats]:
        """Mel [80, F] and noise [480 F, 9] -> the waveform and its source signal, [480 F] each.

        `source_tail`, which may be empty, replaces the start of the source.
        """


class Backend(Protocol):
    """Each method runs on the thread of the worker that will use its result, and binds that thread's device."""

    def vision(self, bundle: Bundle, placement: Placement) -> VisionEncoder: ...

    def audio(self, bundle: Bundle, placement: Placement) -> AudioEncoder: ...

    def llm(self, file: GgufFile, placement: Placement) -> tuple[Decoder, Tokenizer]: ...

    def tts(self, bundle: Bundle, placement: Placement) -> Decoder: ...

    def flow(self, bundle: Bundle, placement: Placement) -> Flow: ...

    def vocoder(self, bundle: Bundle, placement: Placement) -> Vocoder: ...


def close_network(network: object) -> None:
    if close := getattr(network, "close", None):
        close()
