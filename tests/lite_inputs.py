"""Things to say and to show to `lite`."""

import functools
from pathlib import Path

import numpy as np
import soxr
from huggingface_hub import hf_hub_download
from PIL import Image, ImageDraw, ImageFont

from omni_pipeline import Recording
from omni_pipeline.lite.espeak import phonemes
from omni_pipeline.lite.piper import PiperFlow, PiperVocoder

COLOUR, WORD = "What colour is the shape?", "What word do you see?"


@functools.cache
def _voice():
    """Another voice than `lite`'s own."""
    name = "en/en_US/john/medium/en_US-john-medium.onnx"
    names = {"voice": name, "voice_config": f"{name}.json"}
    models = {role: Path(hf_hub_download("rhasspy/piper-voices", name)) for role, name in names.items()}
    return PiperFlow(models, 1, np.random.default_rng(0)), PiperVocoder(models, 1)


@functools.cache
def say(text):
    flow, vocoder = _voice()
    return soxr.resample(vocoder(flow(phonemes(text, "en"), np.random.default_rng(0))), 22050, 16000)


def sound_of(path):
    return np.concatenate([frame.sound for frame in Recording(path)])


def shape(colour, kind="ellipse"):
    image = Image.new("RGB", (640, 480), "white")
    getattr(ImageDraw.Draw(image), kind)((200, 120, 440, 360), fill=colour)
    return np.asarray(image)


def word(text):
    image = Image.new("RGB", (640, 480), "white")
    ImageDraw.Draw(image).text((320, 240), text, fill="black", font=ImageFont.load_default(110), anchor="mm")
    return np.asarray(image)
