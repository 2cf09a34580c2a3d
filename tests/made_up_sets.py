"""Small data sets in the published layouts. Each video shows one coloured shape, so its answers are plain."""

import itertools
import json
import sys
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pyarrow
import pyarrow.parquet
from helpers import loud, write_wav
from PIL import Image, ImageDraw

COLOURS = ("red", "green", "blue", "yellow")
SHAPES = ("circle", "square", "triangle", "star")


def write_video(path, pictures, fps, options=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    height, width, _ = pictures[0].shape
    with av.open(path, "w", options={"movflags": "faststart"}) as container:
        stream = container.add_stream("libx264", fps, {"threads": "1", **(options or {})}, width=width, height=height)
        for number, picture in enumerate(pictures):
            frame = av.VideoFrame.from_ndarray(picture, "rgb24")
            frame.pts, frame.time_base = number, 1 / Fraction(fps)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def draw(colour, shape, size):
    image = Image.new("RGB", (size, size), "white")
    pen, middle, radius = ImageDraw.Draw(image), size / 2, size / 3
    if shape == "circle":
        pen.circle((middle, middle), radius, colour)
    elif shape == "star":
        corners = [(radius * (1, 0.4)[n % 2], np.pi * n / 5) for n in range(10)]
        pen.polygon([(middle + far * np.sin(angle), middle - far * np.cos(angle)) for far, angle in corners], colour)
    else:
        pen.regular_polygon((middle, middle, radius), {"square": 4, "triangle": 3}[shape], fill=colour)
    return np.asarray(image)


def scenes(count, seconds, size):
    """Each video's name, its frames, and its questions with their options and answers."""
    rng = np.random.default_rng(0)
    pairs = sorted(itertools.product(range(4), repeat=2), key=lambda pair: (pair[1] - pair[0]) % 4)
    for number, (colour, shape) in enumerate(pairs[:count]):
        questions = []
        for text, names, right in (
            ("What colour is the shape?", COLOURS, colour),
            ("What is the shape?", SHAPES, shape),
        ):
            order = list(rng.permutation(4))
            options = [f"{letter}. {names[each]}" for letter, each in zip("ABCD", order, strict=True)]
            questions.append((text, options, "ABCD"[order.index(right)]))
        yield f"v{number}", [draw(COLOURS[colour], SHAPES[shape], size)] * (2 * seconds), questions


def write_video_mme(folder, count, seconds=1, size=48):
    rows = []
    for name, pictures, questions in scenes(count, seconds, size):
        write_video(folder / "data" / f"{name}-file.mp4", pictures, 2)
        video = {"video_id": name, "videoID": f"{name}-file", "duration": "short", "domain": "Art", "sub_category": "x"}
        for number, (text, options, answer) in enumerate(questions, 1):
            asked = {"question": text, "options": options, "answer": answer}
            rows.append(
                {**video, "question_id": f"{name}-{number}", "task_type": ("colour", "shape")[number - 1], **asked}
            )
    write_table(folder, rows)
    return rows


def write_table(folder, rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / "test-00000-of-00001.parquet")


def write_daily_omni(folder, count, seconds=2, size=48):
    """As the harness converts it. The sound outlasts the last frame by 1.25 s."""
    rows = []
    for name, pictures, questions in scenes(count, seconds, size):
        paths = {"VideoPath": f"Videos/{name}/{name}_video.mp4", "WavPath": f"Videos/{name}/{name}_audio.wav"}
        write_video(folder / paths["VideoPath"], pictures, 2)
        write_wav(folder / paths["WavPath"], loud(seconds + 0.25))
        for text, options, answer in questions:
            asked = {"question": text, "choices": options, "gt_answer": answer}
            rows.append({"video_id": name, **asked, **paths, "qa_type": "Inference", "video_duration": "30s"})
    (folder / "daily_omni.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return rows


if __name__ == "__main__":
    write_video_mme(Path(sys.argv[1]), 16, seconds=2, size=256)
