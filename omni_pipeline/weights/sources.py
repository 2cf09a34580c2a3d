"""The hubs that hold the makers' files, by the names that `--source` takes."""

from __future__ import annotations

from collections.abc import Callable

from omni_pipeline.weights import hub, modelscope

RELEASE = "openbmb/MiniCPM-o-4_5-gguf"
PYTORCH_RELEASE = "openbmb/MiniCPM-o-4_5"  # holds what no GGUF file does: voices, and the forbidden tokens

DEFAULT_SOURCE = "huggingface"
SOURCES: dict[str, Callable[[str, str, str], hub.RemoteFile]] = {
    "huggingface": hub.look_up,
    "modelscope": modelscope.look_up,
}
_OTHER_WAYS = {
    "huggingface": "set HF_ENDPOINT to a mirror or pass --source modelscope",
    "modelscope": "pass --source huggingface",
}


def look_up(source: str, repo: str, name: str, last_resort: str = "") -> hub.RemoteFile:
    advice = f"check the name and the network, or {_OTHER_WAYS[source]}"
    if last_resort:
        advice += f"; or {last_resort}"
    return SOURCES[source](repo, name, advice)
