"""The accuracy harness's form of a voice: a folder of three raw arrays, as the two ONNX models gave them."""

from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from omni_pipeline.errors import OmniError
from omni_pipeline.events import Floats
from omni_pipeline.minicpm.bundle import END_CODE, MEL_BINS
from omni_pipeline.minicpm.token2wav import LOOK_AHEAD

_SPEAKER, _CODES, _MEL = "spk_f32.bin", "prompt_tokens_i32.bin", "prompt_mel_btc_f32.bin"
_MOST_CODES = 30 * 25  # the speech tokenizer takes 30 s


class PromptBundle(NamedTuple):
    """All that the flow needs of a clip."""

    codes: list[int]  # the last three are only look-ahead
    speaker: Floats
    mel: Floats  # [80, two frames for each of the other codes]


def read_prompt_bundle(folder: Path, speaker_size: int) -> PromptBundle:
    codes = _array(folder / _CODES, "<i4")
    if not LOOK_AHEAD < len(codes) <= _MOST_CODES or codes.min() < 0 or codes.max() >= END_CODE:
        raise OmniError(f"{folder / _CODES}: should hold {LOOK_AHEAD + 1} to {_MOST_CODES} codes below {END_CODE}")
    frames = 2 * (len(codes) - LOOK_AHEAD)
    mel = _floats(folder / _MEL, frames * MEL_BINS).reshape(frames, MEL_BINS)
    return PromptBundle(codes.tolist(), _floats(folder / _SPEAKER, speaker_size), mel.T)


def _floats(path: Path, count: int) -> Floats:
    values = _array(path, "<f4")
    if len(values) != count:
        raise OmniError(f"{path}: it holds {len(values)} values, and should hold {count}")
    if not np.isfinite(values).all():
        raise OmniError(f"{path}: it holds NaN or infinity")
    return values


def _array(path: Path, kind: str) -> NDArray[Any]:
    try:
        return np.fromfile(path, kind)
    except OSError as error:
        raise OmniError(f"{path}: {error.strerror}; a prompt bundle has {_SPEAKER}, {_CODES} and {_MEL}") from None
