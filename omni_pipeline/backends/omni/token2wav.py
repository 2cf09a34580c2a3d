"""The build's flow and vocoder, one window at a time."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from omni_pipeline.backends.omni.library import Library, ShimObject, require_only_seat
from omni_pipeline.errors import OmniError
from omni_pipeline.events import Floats
from omni_pipeline.minicpm.bundle import END_CODE, MEL_BINS, Bundle
from omni_pipeline.minicpm.interfaces import CodeWindow
from omni_pipeline.minicpm.token2wav import FRAME_SAMPLES, SILENCE_CODE, WINDOW_CODES, mel_frames
from omni_pipeline.runtime.placement import Placement
from omni_pipeline.weights.gguf_file import GgufFile

# llama.cpp-omni has the official model's sizes written into it, and aborts the process on any others.
_WIDTH = 512
_BLOCKS = 16
_HEADS = 8
_ENCODER_LAYERS = 10
_ENTRY = 2 * _WIDTH // _HEADS  # a head's key and value


def _require_official_size(file: GgufFile, tensor: str) -> None:
    if (width := file.shape(tensor)[0]) != _WIDTH:
        raise file.error(f"llama.cpp-omni runs Token2Wav only at the official width of {_WIDTH}, not {width}")


class OmniFlow(ShimObject):
    """The build's flow, with one seat."""

    def __init__(self, library: Library, bundle: Bundle, placement: Placement) -> None:
        _require_official_size(bundle["flow_matching"], "estimator.in_proj.weight")
        encoder, *others = (bundle[part].path for part in ("encoder", "flow_matching", "flow_extra"))
        super().__init__(library, "flow", placement, encoder, *map(bytes, others))
        self.use(0, bundle["prompt_cache"])

    def use(self, seat: int, voice: GgufFile) -> None:
        require_only_seat(seat)
        frames = voice.expect("prompt_cache.conformer_att_cache", _ENCODER_LAYERS, _HEADS, -1, _ENTRY)[2]
        steps = voice.expect("prompt_cache.estimator_cnn_cache", 2, -1, 2, -1)[1] // _BLOCKS
        shapes = {
            "spk_cb": (-1,),
            "conformer_cnn_cache": (6, _WIDTH),
            "conformer_att_cache": (_ENCODER_LAYERS, _HEADS, frames, _ENTRY),
            "estimator_cnn_cache": (2, steps * _BLOCKS, 2, 2 * _WIDTH),
            "estimator_att_cache": (2, steps * _BLOCKS * _HEADS, frames, _ENTRY),
        }
        self._call("voice", steps, *(voice.floats(f"prompt_cache.{name}", *shape) for name, shape in shapes.items()))
        self._fresh = True

    def run(self, windows: Sequence[CodeWindow]) -> list[Floats]:
        """The window's mel. The graphs have one length, so a short window is filled with silence and its mel cut."""
        ((seat, codes, noise, final),) = windows
        require_only_seat(seat)
        frames = mel_frames(len(codes), final)
        whole = mel_frames(WINDOW_CODES, final)
        if not 0 < frames <= whole or noise.shape != (MEL_BINS, frames):
            raise OmniError(f"the flow cannot take {len(codes)} codes with noise of {list(noise.shape)}")
        if not 0 <= min(codes) <= max(codes) < END_CODE:
            raise OmniError(f"speech codes lie between 0 and {END_CODE - 1}")
        window = np.array([*codes, *[SILENCE_CODE] * (WINDOW_CODES - len(codes))], np.int32)
        # The kept frames attend to the filling, so that has to start from noise too.
        start = np.pad(noise.T, ((0, whole - frames), (0, 0)), "wrap")
        mel = np.empty((MEL_BINS, whole), np.float32)
        self._fresh = False
        self._call("run", window, np.ascontiguousarray(start, np.float32), final, mel)
        return [mel[:, :frames]]

    def clear(self, seat: int) -> None:
        require_only_seat(seat)
        if not self._fresh:
            self._call("reset")
            self._fresh = True


class OmniVocoder(ShimObject):
    def __init__(self, library: Library, file: GgufFile, placement: Placement) -> None:
        _require_official_size(file, "conv_pre.weight")
        super().__init__(library, "vocoder", placement, file.path)

    def run(self, mel: Floats, noise: Floats, source_tail: Floats) -> tuple[Floats, Floats]:
        """The waveform and its source signal. The build adds no noise to that, so `noise` goes unused."""
        wave, source = np.empty((2, mel.shape[1] * FRAME_SAMPLES), np.float32)
        self._call("run", np.ascontiguousarray(mel, np.float32), np.ascontiguousarray(source_tail), wave, source)
        return wave, source
