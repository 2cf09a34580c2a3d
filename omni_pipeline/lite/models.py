"""The files that `lite` needs, in Hugging Face's own cache."""

from __future__ import annotations

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import huggingface_hub

from omni_pipeline.errors import OmniError
from omni_pipeline.weights.hub import look_up, reaching

_WHISPER = "openai/whisper-base"
_LLM = "HuggingFaceTB/SmolLM2-360M-Instruct"
_VLM = "HuggingFaceTB/SmolVLM-500M-Instruct"
_VOICES = "rhasspy/piper-voices"
_VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
FILES = {
    "whisper": (_WHISPER, "model.safetensors"),
    "whisper_config": (_WHISPER, "config.json"),
    "whisper_tokens": (_WHISPER, "tokenizer.json"),
    "llm": (_LLM, "model.safetensors"),
    "llm_config": (_LLM, "config.json"),
    "llm_tokens": (_LLM, "tokenizer.json"),
    "voice": (_VOICES, _VOICE),
    "voice_config": (_VOICES, f"{_VOICE}.json"),
}
VISION_FILES = {
    "vlm": (_VLM, "model.safetensors"),
    "vlm_config": (_VLM, "config.json"),
    "vlm_tokens": (_VLM, "tokenizer.json"),
}
DESCRIPTION = "whisper-base + SmolLM2-360M-Instruct (Q8_0) + Piper en_US-ljspeech-medium"
VISION_DESCRIPTION = "SmolVLM-500M-Instruct (Q8_0)"

WEIGHT_BYTES = 900_000_000  # once loaded, without vision
VISION_BYTES = 830_000_000  # the tower, and a second LLM with the first's dimensions
LLM_VALUES = 362_000_000
CACHE_BYTES_PER_POSITION = 32 * 2 * 320 * 2  # the LLM's layers, keys and values, their width, and F16
LONGEST_CONTEXT = 8192

Models = dict[str, Path]

_log = logging.getLogger(__name__)


def find_models(vision: bool = True) -> Models:
    """The path of each file. The network is asked only for what the cache lacks."""
    return _find(FILES | VISION_FILES if vision else FILES)


def find_whisper() -> Models:
    return _find({role: where for role, where in FILES.items() if where[0] == _WHISPER})


def _find(files: dict[str, tuple[str, str]]) -> Models:
    cached = {role: huggingface_hub.try_to_load_from_cache(*where) for role, where in files.items()}
    models = {role: Path(path) for role, path in cached.items() if isinstance(path, str)}
    missing = {role: where for role, where in files.items() if role not in models}
    repos = ", ".join(dict.fromkeys(repo for repo, _ in missing.values()))
    advice = (
        f"lite lacks {repos}: set HF_ENDPOINT to a mirror, "
        f"or run `omni-pipeline download --lite` on a connected machine and copy its cache to "
        f"{huggingface_hub.constants.HF_HUB_CACHE}"
    )
    remotes = {role: look_up(*where, advice) for role, where in missing.items()}
    for role, remote in remotes.items():
        _log.info("downloading %s of %s (%.1f MB)", remote.name, remote.repo, remote.size / 1e6)
        with reaching(remote.repo, remote.name, advice):
            models[role] = Path(huggingface_hub.hf_hub_download(remote.repo, remote.name))
    return models


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Name the file if it turns out to be damaged. Each library has its own errors for that, and none names it."""
    try:
        yield
    except (OmniError, OSError, MemoryError):
        raise
    except Exception as error:
        raise OmniError(f"{path}: damaged ({str(error)[:80]}); delete {path.resolve()} and run again") from error


def read_json(path: Path) -> Any:
    with reading(path):
        return json.loads(path.read_bytes())
