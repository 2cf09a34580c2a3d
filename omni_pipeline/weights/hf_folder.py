"""A text model as Hugging Face keeps it: a config, a tokenizer, and safetensors of floats or of block FP8."""

from __future__ import annotations

import json
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import gguf
import numpy as np
from numpy.typing import NDArray
from pydantic import ValidationError
from safetensors import SafetensorError, safe_open

from omni_pipeline.errors import OmniError
from omni_pipeline.files import LFS_POINTER
from omni_pipeline.weights.hf_config import ARCHITECTURES, HfConfig
from omni_pipeline.weights.model_file import ModelFile

if TYPE_CHECKING:
    from torch import Tensor

_CONFIG = "config.json"
_INDEX = "model.safetensors.index.json"
_FP8 = "F8_E4M3"
_TYPES = ("F32", "F16", "BF16", _FP8)
_SCALES = "_scale_inv"  # after an FP8 matrix's name: what each of its blocks is multiplied by
_TABLE, _HEAD = "token_embd.weight", "output.weight"


class _Tensor(NamedTuple):
    shape: tuple[int, ...]
    type_name: str
    path: Path
    key: str


def find_hf_folder(model: Path) -> Path | None:
    """The folder, if `model` is one or a file of one. A folder that holds a GGUF file stands for that file."""
    if model.is_file() and (model.suffix == ".safetensors" or model.name in (_CONFIG, _INDEX)):
        return model.parent
    if not model.is_dir() or any(model.glob("*.gguf")):
        return None
    return model if (model / _CONFIG).exists() or any(model.glob("*.safetensors")) else None


class HfFolder(ModelFile):
    """Opening it reads the config and the headers, and needs no torch."""

    tensors: dict[str, _Tensor]

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        values = self.read_json(_CONFIG)
        self.architecture = self._architecture(values.get("architectures"))
        self.config = self._checked_config(values)
        self._shards = self._find_shards()
        stored = {each.key: each for shard in self._shards for each in _read_header(shard)}
        self._scales = {key.removesuffix(_SCALES): stored.pop(key) for key in list(stored) if key.endswith(_SCALES)}
        self.tensors = self._by_gguf_name(stored)
        self.meta["general.architecture"] = self.architecture
        self.meta[f"{self.architecture}.context_length"] = self.config.max_position_embeddings
        self.meta["tokenizer.chat_template"] = self._chat_template()

    @property
    def nbytes(self) -> int:
        return sum(shard.stat().st_size for shard in self._shards)

    def read_json(self, name: str, optional: bool = False) -> dict[str, Any]:
        if optional and not (self.path / name).exists():
            return {}
        try:
            values = json.loads(self.read_text(name))
        except ValueError as error:
            raise OmniError(f"{self.path / name}: not valid JSON ({error})") from None
        if not isinstance(values, dict):
            raise OmniError(f"{self.path / name}: should hold a JSON object")
        return values

    def read_text(self, name: str) -> str:
        """In any of the encodings that JSON is saved in, with or without a byte order mark."""
        data = _read_start(self.path / name, -1)
        return data.decode(json.detect_encoding(data), errors="replace")

    def read(self, name: str, first: int, end: int) -> Tensor:
        """A range of rows. It may be a view of the file, and is in the stored type unless that is FP8."""
        tensor = self.tensors[name]
        values = _open(tensor)[first:end]
        if tensor.type_name != _FP8:
            return values  # type: ignore[no-any-return]
        assert self.config.quantization_config
        height, width = self.config.quantization_config.weight_block_size
        scales = _open(self._scales[tensor.key])[:].float()[np.arange(first, end) // height]
        return values.float() * scales.repeat_interleave(width, dim=1)[:, : tensor.shape[1]]  # type: ignore[no-any-return]

    def floats(self, name: str, *shape: int) -> NDArray[np.float32]:
        sizes = self.expect(name, *shape) if shape else self.shape(name)
        return np.array(self.read(name, 0, self.shape(name)[0]).float().numpy()).reshape(sizes)

    def rows(self, name: str, indexes: Sequence[int]) -> NDArray[np.float32]:
        count, width = self.expect(name, -1, -1)
        found = np.empty((len(indexes), width), np.float32)
        for row, index in zip(found, indexes, strict=True):
            if not 0 <= index < count:
                raise self.error(f"{name} has no row {index}")
            is_plain_table = name == _TABLE and self.tensors[name].type_name != _FP8
            values = self._table[index : index + 1] if is_plain_table else self.read(name, index, index + 1)
            row[:] = values.float().numpy()
        return found

    @cached_property
    def _table(self) -> Any:
        """It stays open, since every token reads it. The others do not, so that their pages leave the process."""
        return _open(self.tensors[_TABLE])

    def _architecture(self, names: object) -> str:
        name = str(names[0] if isinstance(names, list) and names else names)
        if name in ARCHITECTURES:
            return ARCHITECTURES[name]
        if name == "MiniCPMO":
            raise self.error("MiniCPM-o runs from its GGUF release, which `omni-pipeline download` fetches")
        found = f"the architecture {name} is not supported" if names else f"{_CONFIG} names no architectures"
        raise self.error(f"{found}; a folder may hold {', '.join(ARCHITECTURES)}")

    def _checked_config(self, values: dict[str, Any]) -> HfConfig:
        try:
            return HfConfig.model_validate(values)
        except ValidationError as error:
            fault = error.errors()[0]
            name = ".".join(map(str, fault["loc"]))
            reason = fault["msg"].removeprefix("Input ").removeprefix("Value error, ")
            problem = (
                f"it lacks {name}" if fault["type"] == "missing" else f"{name} is {fault['input']!r:.60}: {reason}"
            )
            raise OmniError(f"{self.path / _CONFIG}: not supported, because {problem}") from None

    def _find_shards(self) -> list[Path]:
        """An index rules out the other copies that some folders hold."""
        places = self.read_json(_INDEX, optional=True).get("weight_map")
        if isinstance(places, dict):
            return sorted({self.path / str(name) for name in places.values()})
        if shards := sorted(self.path.glob("model*.safetensors")):
            return shards
        raise self.error("it has no model.safetensors; weights in other formats are not read")

    def _by_gguf_name(self, stored: dict[str, _Tensor]) -> dict[str, _Tensor]:
        """A tensor that has no such name keeps its own."""
        names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, self.config.num_hidden_layers)
        tensors = {}
        for key, tensor in stored.items():
            if not key.endswith("rotary_emb.inv_freq"):  # old files keep what the config implies
                self._check_type(tensor)
                tensors[names.get_name(key, (".weight",)) or key] = tensor
        if self.config.tie_word_embeddings:
            tensors.pop(_HEAD, None)
        elif self.config.tie_word_embeddings is False and _HEAD not in tensors:
            raise self.error("it lacks the tensor lm_head.weight; download it again")
        return tensors

    def _check_type(self, tensor: _Tensor) -> None:
        if tensor.type_name not in _TYPES:
            raise self.error(f"{tensor.key} is {tensor.type_name}, and only {', '.join(_TYPES)} are supported")
        if tensor.type_name == _FP8:
            config, scales = self.config.quantization_config, self._scales.get(tensor.key)
            blocks = config and tuple(
                -(-n // size) for n, size in zip(tensor.shape, config.weight_block_size, strict=False)
            )
            if scales is None or scales.shape != blocks or scales.type_name not in _TYPES:
                raise self.error(f"{tensor.key} is FP8, but lacks a scale for each block of weight_block_size")

    def _chat_template(self) -> object:
        if (self.path / "chat_template.jinja").exists():
            return self.read_text("chat_template.jinja")
        template = self.read_json("tokenizer_config.json", optional=True).get("chat_template")
        if isinstance(template, list):  # several, by name
            named = (each for each in template if isinstance(each, dict))
            return next((each.get("template") for each in named if each.get("name") == "default"), None)
        return template


def _read_start(path: Path, size: int) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(size)
    except OSError as error:
        raise OmniError(f"{path}: {error.strerror}") from None
    if data.startswith(LFS_POINTER):
        raise OmniError(f"{path}: a Git LFS pointer, not the file itself; run `git lfs pull`")
    return data


def _read_header(path: Path) -> list[_Tensor]:
    _read_start(path, len(LFS_POINTER))
    try:
        with safe_open(path, "numpy") as file:
            slices = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118 - it is not a mapping
            return [_Tensor(tuple(each.get_shape()), each.get_dtype(), path, key) for key, each in slices.items()]
    except (SafetensorError, OSError) as error:
        raise OmniError(f"{path}: truncated or damaged ({error}); download it again") from None


def _open(tensor: _Tensor) -> Any:
    return safe_open(tensor.path, "pt").get_slice(tensor.key)
