"""What the user asks of set-up, through the variables that docs/install.md lists."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass

from omni_pipeline.errors import OmniError
from omni_pipeline.files import replacing
from scripts.installer.venv import FOLDER, read_record

PYTORCH_INDEX = "https://download.pytorch.org/whl"

# `make run` sets up again after an update of the checkout, and must not undo what an earlier `make setup` was told.
_REMEMBERED = ("ACCELERATOR", "TORCH_NPU", "SOC_TYPE", "CMAKE_ARGS")
_RECORD = FOLDER / "wishes.json"


@dataclass(frozen=True)
class Wishes:
    """An empty value leaves the choice to set-up."""

    accelerator: str = ""
    torch_npu: str = ""
    soc_type: str = ""
    cmake_args: str = ""
    torch_index: str = PYTORCH_INDEX  # empty: ask only pip's own
    with_llama: bool = True
    recalled: tuple[str, ...] = ()  # the variables whose values are an earlier run's


def read_wishes(variables: Mapping[str, str]) -> Wishes:
    earlier = read_record(_RECORD)
    values = {name: variables.get(name, earlier.get(name, "")) for name in _REMEMBERED}
    if values["ACCELERATOR"] not in ("", "cpu", "cuda", "npu"):
        raise OmniError(f"ACCELERATOR should be cpu, cuda or npu, not {values['ACCELERATOR']}")
    index = variables.get("TORCH_INDEX") or PYTORCH_INDEX
    if index != "off" and not index.startswith(("https://", "http://", "file://")):
        raise OmniError("TORCH_INDEX should be the URL of a mirror of PyTorch's index, or off")
    return Wishes(
        accelerator=values["ACCELERATOR"],
        torch_npu=values["TORCH_NPU"],
        soc_type=values["SOC_TYPE"],
        cmake_args=values["CMAKE_ARGS"],
        torch_index="" if index == "off" else index.rstrip("/"),
        with_llama=variables.get("BACKEND") != "torch",
        recalled=tuple(f"{name}={value}" for name, value in values.items() if value and name not in variables),
    )


def remember(wishes: Wishes) -> None:
    values = {name: getattr(wishes, name.lower()) for name in _REMEMBERED}
    with replacing(_RECORD) as partial:
        partial.write_text(json.dumps({"version": "1", **values}))
