"""What `lite` answers aloud about drawn pictures of many sizes. Whisper listens to each answer, and that is scored."""

from __future__ import annotations

import argparse
import re
from collections import Counter
from collections.abc import Iterator

import numpy as np
import soxr
from harness import RATE
from lite import speaker
from PIL import Image, ImageDraw, ImageFont

from omni_pipeline import Decision, Frame, Settings, Speech, open_engine
from omni_pipeline.backends.builtin.layers import bind
from omni_pipeline.lite.models import find_whisper
from omni_pipeline.lite.playback import OUTPUT_RATE
from omni_pipeline.lite.whisper import Transcriber
from omni_pipeline.runtime.placement import Placement

COLOUR, WORD = "What colour is the shape?", "What word do you see?"
# The picture's size, its background, and the shape's colour and number of sides.
SHAPES = [
    ((1920, 1080), "white", "orange", 3),
    ((720, 1280), "black", "yellow", 6),
    ((96, 96), "white", "black", 4),
    ((1500, 300), "lightgray", "blue", 5),
    ((300, 1200), "white", "pink", 60),
    ((4000, 3000), "navy", "white", 60),
    ((800, 600), "white", "brown", 4),
    ((512, 512), "yellow", "green", 3),
]
# The picture's size, its background, the ink, the word, and its height in pixels.
WORDS = [
    ((1920, 1080), "white", "black", "Bicycle", 70),
    ((720, 1280), "black", "white", "OCEAN", 150),
    ((160, 90), "white", "red", "lemon", 36),
    ((1500, 300), "yellow", "blue", "Mountain", 160),
    ((300, 1200), "white", "black", "EXIT", 90),
    ((4000, 3000), "darkgreen", "white", "coffee", 500),
    ((800, 600), "lightgray", "purple", "HELLO", 120),
    ((512, 512), "white", "black", "Rabbit", 28),
]


def cases() -> Iterator[tuple[str, Image.Image, str]]:
    """A question, a picture, and the word that the answer must hold."""
    for (width, height), background, colour, sides in SHAPES:
        image = Image.new("RGB", (width, height), background)
        ImageDraw.Draw(image).regular_polygon((width / 2, height / 2, min(width, height) / 3), sides, fill=colour)
        yield COLOUR, image, colour
    for (width, height), background, ink, word, size in WORDS:
        image = Image.new("RGB", (width, height), background)
        ImageDraw.Draw(image).text((width / 2, height / 2), word, ink, ImageFont.load_default(size), anchor="mm")
        yield WORD, image, word


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    say = speaker()
    scores: Counter[tuple[str, str]] = Counter()
    with open_engine(Settings()) as engine:
        transcribe = Transcriber(find_whisper(), bind(Placement("cpu", 1)))
        for question, image, wanted in cases():
            with engine.start() as conversation:
                conversation.play([Frame(say(question), (np.asarray(image),))], 0)
                events = list(conversation.events())
            written = "".join(event.text for event in events if isinstance(event, Decision))
            speech = [event.samples for event in events if isinstance(event, Speech)]
            heard = transcribe(soxr.resample(np.concatenate(speech), OUTPUT_RATE, RATE)) if speech else ""
            print(f"  {image.width}x{image.height} {wanted}: wrote {written!r}, was heard as {heard!r}")
            for form, answer in (("written", written), ("heard", heard)):
                scores[question, form] += bool(re.search(rf"\b{wanted}\b", answer, re.IGNORECASE))
    for question, count in ((COLOUR, len(SHAPES)), (WORD, len(WORDS))):
        print(f"{question} Of {count}: {scores[question, 'written']} written, {scores[question, 'heard']} heard")


if __name__ == "__main__":
    main()
