"""`lite` in real time: first audio, compute RTF, playback gaps, peak memory, and how soon an interruption stops it."""

from __future__ import annotations

import argparse
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import av
import numpy as np
import soxr
from harness import RATE, Figures, interleave, run_duplex, write_wav
from huggingface_hub import hf_hub_download
from PIL import Image, ImageDraw

from omni_pipeline.events import Floats
from omni_pipeline.lite.espeak import phonemes
from omni_pipeline.lite.models import read_json
from omni_pipeline.lite.piper import PiperFlow, PiperVocoder
from omni_pipeline.perf.analysis import analyse
from omni_pipeline.perf.reading import read_report

QUESTION = "Could you please tell me what colour the shape is?"  # about three seconds
STORY, CUTTING_IN = "Tell me a long story about a lighthouse.", "Stop. What is the capital of Italy?"
_VOICE = "en/en_US/john/medium/en_US-john-medium.onnx"
_VIDEO_S = 6
_CUT_IN_S = 8
_AUDIBLE = 0.01  # of full scale
# A file's frame is pushed when its first sample is due. A microphone would deliver it only after its last.
_FRAME_MS = 100


def speaker() -> Callable[[str], Floats]:
    """Speaks a text at 16 kHz. The voice is not `lite`'s own, whose short questions Whisper often mishears."""
    files = {"voice": _VOICE, "voice_config": f"{_VOICE}.json"}
    models = {role: Path(hf_hub_download("rhasspy/piper-voices", name)) for role, name in files.items()}
    rate = read_json(models["voice_config"])["audio"]["sample_rate"]
    flow, vocoder = PiperFlow(models, 1, np.random.default_rng(0)), PiperVocoder(models, 1)
    return lambda text: soxr.resample(vocoder(flow(phonemes(text, "en"), np.random.default_rng(0))), rate, RATE)


def disc(left: int) -> Image.Image:
    image = Image.new("RGB", (640, 480), "white")
    ImageDraw.Draw(image).ellipse((left, 120, left + 240, 360), fill="red")
    return image


def write_moving_disc(path: Path, sound: Floats) -> str:
    with av.open(str(path), "w") as file:
        video = file.add_stream("mpeg4", rate=1, width=640, height=480)
        audio = file.add_stream("aac", rate=RATE, layout="mono")
        for second in range(_VIDEO_S):
            file.mux(video.encode(av.VideoFrame.from_ndarray(np.asarray(disc(60 * second)))))
        samples = av.AudioFrame.from_ndarray(sound[None], "flt", "mono")
        samples.rate = RATE
        file.mux([*video.encode(), *audio.encode(samples), *audio.encode()])
    return str(path)


def talked_over(say: Callable[[str], Floats]) -> Floats:
    """A request for a story, and another question whose first audible sample comes at `_CUT_IN_S`."""
    story, question = say(STORY), say(CUTTING_IN)
    onset = int(np.argmax(np.abs(question) > _AUDIBLE))
    return np.concatenate([np.pad(story, (0, _CUT_IN_S * RATE - len(story))), question[onset:]])


def measure(*flags: str, cut_in_s: float | None = None) -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        run_duplex([sys.executable, "-m", "omni_pipeline.duplex", *flags], Path(folder))
        run = analyse(read_report(Path(folder)))
        print(Path(folder, "transcript.txt").read_text(), file=sys.stderr)
    if not run.playback or run.compute_rtf is None:
        sys.exit(f"{run.report.part('input')['name']} got no spoken answer")
    figures = {
        "first audio, worst turn, ms": max(turn.first_audio_ms or 0 for turn in run.turns),
        "compute RTF": run.compute_rtf,
        "playback gaps": run.playback.gaps,
        "peak memory, MB": run.report.own["peak_memory_mb"],
    }
    if cut_in_s is not None:
        cuts = [cut for cut in run.report.interruptions if cut.heard_s]
        if not cuts:
            sys.exit(f"no speech was stopped by the question at {cut_in_s} s")
        figures["speech stops after, ms"] = cuts[0].time + _FRAME_MS - 1000 * cut_in_s
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recordings", type=Path, nargs="*", help="run in turn with the four inputs of its own")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    say = speaker()
    spoken = say(QUESTION)
    print(f"the question lasts {len(spoken) / RATE:.1f} s")
    sound = np.pad(spoken, (RATE // 2, 0))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        question = write_wav(folder / "question.wav", sound)
        interrupted = write_wav(folder / "interrupted.wav", talked_over(say))
        disc(200).save(folder / "disc.png")
        ways = {
            "no picture": partial(measure, "--input", question),
            "a new picture": partial(measure, "--input", question, "--image", str(folder / "disc.png")),
            "a moving picture": partial(measure, "--input", write_moving_disc(folder / "disc.mp4", sound)),
            "an interruption": partial(measure, "--input", interrupted, cut_in_s=_CUT_IN_S),
        }
        for recording in args.recordings:
            ways[str(recording)] = partial(measure, "--input", str(recording.absolute()))
        measured = interleave(ways, args.rounds)
    for title, results in measured.items():
        print(title)
        for figure in results[0]:
            values = [result[figure] for result in results]
            print(f"  {figure:28}{median(values):8.4g}  ({min(values):.4g} to {max(values):.4g})")


if __name__ == "__main__":
    main()
