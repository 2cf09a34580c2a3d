"""Pictures to LLM embeddings: the VPM's sizes and slices."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from PIL import Image

from omni_pipeline.events import Floats, Picture
from omni_pipeline.minicpm.interfaces import VisionEncoder
from omni_pipeline.weights.gguf_file import GgufFile


class Seen(NamedTuple):
    tiles: list[Floats]  # the embeddings of the overview, then of the slices
    columns: int  # of slices


class Sight:
    def __init__(self, file: GgufFile, encoder: VisionEncoder) -> None:
        self.side = int(file.key("clip.vision.image_size"))
        self.patch = int(file.key("clip.vision.patch_size"))
        self._mean = np.asarray(file.key("clip.vision.image_mean"), np.float32)
        self._deviation = np.asarray(file.key("clip.vision.image_std"), np.float32)
        self.queries = file.expect("resampler.query", -1, -1)[0]  # embeddings for each tile
        self._encoder = encoder

    def encode(self, tile: Image.Image) -> Floats:
        pixels = np.asarray(tile).transpose(2, 0, 1).astype(np.float32, order="C")  # numpy is slow on a last axis of 3
        pixels /= 255
        pixels -= self._mean[:, None, None]
        pixels /= self._deviation[:, None, None]
        return self._encoder.encode(pixels)

    def tiles(self, picture: Picture, max_slices: int) -> list[Image.Image]:
        """The overview, then the slices row by row."""
        image = Image.fromarray(picture)
        tiles = [image.resize(self._fit(*image.size), Image.Resampling.BICUBIC)]
        columns, rows = self.grid(picture, max_slices)
        if columns * rows > 1:
            width, height = self._fit(_snap(image.width, columns) / columns, _snap(image.height, rows) / rows)
            whole = image.resize((columns * width, rows * height), Image.Resampling.BICUBIC)
            corners = [(column * width, row * height) for row in range(rows) for column in range(columns)]
            tiles += [whole.crop((x, y, x + width, y + height)) for x, y in corners]
        return tiles

    def count_tiles(self, picture: Picture, max_slices: int) -> int:
        slices = math.prod(self.grid(picture, max_slices))
        return 1 if slices == 1 else 1 + slices

    def _fit(self, width: float, height: float) -> tuple[int, int]:
        """About side x side pixels in whole patches, at the same aspect ratio."""
        ratio = width / height
        fitted = int(self.side / math.sqrt(ratio))
        return _snap(int(fitted * ratio), self.patch), _snap(fitted, self.patch)

    def grid(self, picture: Picture, max_slices: int) -> tuple[int, int]:
        """The columns and rows of slices; 1 by 1 means none."""
        height, width, _ = picture.shape
        ideal = min(math.ceil(width * height / self.side**2), max_slices)
        if ideal <= 1:
            return 1, 1
        counts = [count for count in (ideal - 1, ideal, ideal + 1) if 1 < count <= max_slices]
        grids = [(across, count // across) for count in counts for across in range(1, count + 1) if not count % across]
        return min(grids, key=lambda grid: abs(math.log(width / height) - math.log(grid[0] / grid[1])))


def _snap(value: float, step: int) -> int:
    return max(round(value / step) * step, step)
