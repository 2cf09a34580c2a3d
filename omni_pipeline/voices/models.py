"""The two ONNX models that turn a clip into speech codes and a speaker vector. The GGUF release lacks both."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from omni_pipeline.errors import OmniError
from omni_pipeline.events import Floats
from omni_pipeline.minicpm.bundle import END_CODE, Bundle
from omni_pipeline.voices.features import speaker_features, tokenizer_features
from omni_pipeline.weights.cache import cache_folder
from omni_pipeline.weights.hub import fetch, require_space
from omni_pipeline.weights.sources import PYTORCH_RELEASE, look_up

TOKENIZER = "speech_tokenizer_v2_25hz.onnx"
SPEAKER = "campplus.onnx"
MODELS = TOKENIZER, SPEAKER
MODELS_NEEDED = (
    f"takes {TOKENIZER} and {SPEAKER}: `omni-pipeline voice` fetches them, or --voice-models names their folder"
)
MODELS_FOLDER = "assets/token2wav"  # in the makers' PyTorch release, and beside a model that `download` fetched

_log = logging.getLogger(__name__)


def find_models(bundle: Bundle, chosen: Path | None) -> Path | None:
    """The folder that holds both. A `chosen` one must, and may be the top of the makers' PyTorch release."""
    if chosen:
        folders = [chosen, chosen / MODELS_FOLDER]
    else:
        folders = [bundle.folder / MODELS_FOLDER, bundle.folder / "token2wav-gguf", _download_folder()]
    for folder in folders:
        if not _lacking(folder):
            return folder
    if chosen:
        raise OmniError(f"voice_models: {chosen} lacks {' and '.join(_lacking(chosen))}")
    return None


def download_models(source: str) -> Path:
    folder = _download_folder()
    advice = f"put {' and '.join(MODELS)} in a folder and pass --voice-models"
    remotes = {folder / name: look_up(source, PYTORCH_RELEASE, f"{MODELS_FOLDER}/{name}", advice) for name in MODELS}
    require_space(folder, sum(remote.size for path, remote in remotes.items() if not path.exists()))
    for path, remote in remotes.items():
        _log.info("downloading %s of %s (%.1f MB)", remote.name, remote.repo, remote.size / 1e6)
        fetch(remote, path)
    return folder


def speech_codes(folder: Path, samples: Floats, threads: int) -> list[int]:
    """The clip's speech codes, 25 for each second."""
    mel = tokenizer_features(samples)
    codes = _run(folder / TOKENIZER, threads, mel[None], np.array([mel.shape[1]], np.int32))
    if abs(len(codes) - mel.shape[1] / 4) > 1 or not ((codes >= 0) & (codes < END_CODE)).all():
        raise OmniError(
            f"{folder / TOKENIZER}: not the S3 tokenizer v2, whose codes come 25 a second, below {END_CODE}"
        )
    return [int(code) for code in codes]


def speaker_vector(folder: Path, samples: Floats, threads: int, size: int) -> Floats:
    vector = _run(folder / SPEAKER, threads, speaker_features(samples)[None])
    if len(vector) != size:
        raise OmniError(f"{folder / SPEAKER}: it gives {len(vector)} values, and the flow takes {size}")
    return vector.astype(np.float32)


def _run(path: Path, threads: int, *inputs: NDArray[Any]) -> NDArray[Any]:
    """The model's first output, flattened. Each runs once for a voice, so neither stays in memory."""
    from omni_pipeline.backends.builtin.onnx_graph import open_session

    try:
        session = open_session(str(path), threads)
        names = [each.name for each in session.get_inputs()]
        return np.ravel(session.run(None, dict(zip(names, inputs, strict=True)))[0])
    except Exception as error:  # onnxruntime's errors have no base class of their own
        cause = " ".join(str(error).split())[-120:]
        raise OmniError(f"{path}: damaged, or not the expected model ({cause})") from error


def _lacking(folder: Path) -> list[str]:
    return [name for name in MODELS if not (folder / name).is_file()]


def _download_folder() -> Path:
    return cache_folder() / "voice-models"
