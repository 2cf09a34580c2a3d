"""SmolLM2's trained weights as an F16 GGUF with its own chat template, as llama.cpp's converter would write it."""

from __future__ import annotations

from pathlib import Path

import huggingface_hub
from gguf import GGMLQuantizationType

from omni_pipeline.lite.llm_file import write_llm
from omni_pipeline.lite.models import FILES, read_json
from omni_pipeline.weights.hub import reaching


def fetch_smollm(size: str) -> tuple[dict[str, Path], str]:
    """The files of SmolLM2-135M or -360M by `lite`'s names for them, and the chat template."""
    repo = f"HuggingFaceTB/SmolLM2-{size}-Instruct"
    names = {role: name for role, (_, name) in FILES.items() if role.startswith("llm")}
    with reaching(repo, "the files", "check the network, or set HF_ENDPOINT to a mirror"):
        files = {role: Path(huggingface_hub.hf_hub_download(repo, name)) for role, name in names.items()}
        return files, read_json(Path(huggingface_hub.hf_hub_download(repo, "tokenizer_config.json")))["chat_template"]


def write_smollm(path: Path, size: str) -> None:
    files, template = fetch_smollm(size)
    write_llm(files, path, GGMLQuantizationType.F16, template)
