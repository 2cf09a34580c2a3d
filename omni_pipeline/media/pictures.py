"""Stills as upright RGB arrays."""

from __future__ import annotations

import math
import warnings
from pathlib import Path

import numpy as np
import pillow_heif
from PIL import Image, ImageOps, UnidentifiedImageError

from omni_pipeline.events import Picture
from omni_pipeline.media.framing import MAX_ASPECT, MAX_PIXELS, check_picture_size
from omni_pipeline.media.source import Source

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF", "PPM")  # none of these runs another program

Image.init()
Image.register_open("HEIF", pillow_heif.HeifImageFile, pillow_heif.is_supported)


def read_picture(path: Path, most_pixels: int | None = None) -> Picture:
    """A still. One of more than `most_pixels` is shrunk to that many, in its own proportions."""
    source = Source(path)
    source.make_seekable()
    formats = [name for name in _FORMATS if name in Image.OPEN]
    with source.open() as file, warnings.catch_warnings(action="ignore"):
        try:
            with Image.open(file, formats=formats) as image:
                check_picture_size(*image.size, source.name)
                image.draft(None, shrunk_size(*image.size, most_pixels))  # a JPEG can be decoded at a smaller scale
                ImageOps.exif_transpose(image, in_place=True)
                rgb = _to_rgb(image)
                return np.asarray(rgb.resize(shrunk_size(*rgb.size, most_pixels), Image.Resampling.BICUBIC))
        except Image.DecompressionBombError:
            raise source.error(f"over the limit of {MAX_PIXELS // 10**6} megapixels") from None
        except UnidentifiedImageError:
            raise source.error(f"not a picture in a known format ({', '.join(_FORMATS)})") from None
        except (ValueError, SyntaxError, EOFError, RuntimeError) as error:
            raise source.error(str(error).strip()) from None


def shrunk_size(width: int, height: int, most_pixels: int | None) -> tuple[int, int]:
    if most_pixels is None or width * height <= most_pixels:
        return width, height
    scale = math.sqrt(most_pixels / (width * height))
    width, height = max(1, int(width * scale)), max(1, int(height * scale))
    return min(width, MAX_ASPECT * height), min(height, MAX_ASPECT * width)  # rounding must not make it too thin


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16-bit grey, which Pillow's own conversion clips to white
        image = Image.fromarray((np.asarray(image).clip(0, 65535) // 257).astype(np.uint8))
    elif image.mode == "F":
        values = np.nan_to_num(np.asarray(image))
        image = Image.fromarray((values * (255 if values.max() <= 1 else 1)).clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
