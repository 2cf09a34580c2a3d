"""What serving costs: the time to begin a conversation, and stage times beside those of an engine with no server.

The input is silence and a picture, to which a seeded bundle speaks a second for each frame. A frame is sent when the
last one's speech is out, so that the stages do not compete for the CPUs. The three ways take turns in every round.
"""

from __future__ import annotations

import argparse
import base64
import json
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import httpx
import numpy as np
from harness import RATE, Figures, interleave, median_of, ratio_of, started, url_when_ready, write_wav
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families
from websockets.sync.client import connect

from omni_pipeline import Engine, Frame, Options, Settings, Speech, open_engine
from omni_pipeline.media.pictures import read_picture
from omni_pipeline.runtime.timeline import Span

FRAMES = 3
POLL_S = 0.1  # the judge's
SILENCE = np.zeros(RATE, np.float32)
AT_ONCE = {"force_listen_count": 0}


class Served:
    def __init__(self, url: str, folder: Path) -> None:
        self._url = url
        self._folder = folder
        self._http = httpx.Client(base_url=url, timeout=600, trust_env=False)

    def metric(self, name: str, **labels: str) -> float:
        families = text_string_to_metric_families(self._http.get("/metrics").text)
        samples = (each for family in families for each in family.samples if each.name == name)
        return sum(each.value for each in samples if labels.items() <= each.labels.items())

    def post(self, route: str, **body: object) -> None:
        self._http.post(f"/v1/stream/{route}", json=body).raise_for_status()

    def begin(self, voice_seed: int) -> float:
        """Seconds until a conversation with a voice of 6 s is ready, as its client sees them."""
        voice = write_wav(self._folder / "voice.wav", np.random.default_rng(voice_seed).normal(0, 0.1, 96000))
        began = time.perf_counter()
        self.post("omni_init", media_type=2, duplex_mode=True, voice_audio=voice)
        return time.perf_counter() - began

    def stages(self, talk: Callable[[], float]) -> Figures:
        before = self.metric("omni_stage_seconds_total", kind="compute")
        waited = talk()
        return {"stages": self.metric("omni_stage_seconds_total", kind="compute") - before, "to speech": waited}

    def over_http(self) -> float:
        output = Path(tempfile.mkdtemp(dir=self._folder))
        waited = 0.0
        media = {"audio_path_prefix": write_wav(output / "in.wav", SILENCE), "img_path_prefix": "picture.png"}
        self.post("omni_init", media_type=2, duplex_mode=True, output_dir=str(output), **AT_ONCE)
        for cnt in range(1, FRAMES + 1):
            wav = output / f"tts_wav/wav_{1000 * cnt}.wav"
            began = time.time()
            self.post("prefill", cnt=cnt, **media)
            self.post("decode")
            while not wav.exists():
                if time.time() > began + 600:
                    sys.exit("no speech came: use a seeded bundle")
                time.sleep(POLL_S)
            waited += wav.stat().st_mtime - began
        self.post("break", reason="duplex_stop")
        return waited

    def over_socket(self) -> float:
        sound = base64.b64encode(SILENCE.tobytes()).decode()
        jpeg = base64.b64encode((self._folder / "picture.jpg").read_bytes()).decode()
        waited = 0.0
        with connect(self._url.replace("http", "ws") + "backend", proxy=None) as socket:
            socket.send(json.dumps({"type": "session.init", "payload": {"config": AT_ONCE}}))
            socket.recv()
            for _ in range(FRAMES):
                began = time.perf_counter()
                socket.send(json.dumps({"type": "input.append", "input": {"audio": sound, "video_frames": [jpeg]}}))
                while json.loads(socket.recv(600))["kind"] != "audio":
                    pass
                waited += time.perf_counter() - began
        return waited


def direct(engine: Engine, frame: Frame) -> Figures:
    """Seconds of compute in the stages, and seconds from the frames to their speech."""
    spans: list[Span] = []
    waited = 0.0
    with engine.start(spans.append, Options(settings=AT_ONCE)) as conversation:
        speech = (event for event in conversation.events() if isinstance(event, Speech))
        for _ in range(FRAMES):
            began = time.perf_counter()
            conversation.push(frame)
            next(speech)
            waited += time.perf_counter() - began
    return {"stages": sum(span.ms for span in spans if span.kind == "compute") / 1000, "to speech": waited}


def measure(served: Served, engine: Engine, frame: Frame, rounds: int) -> None:
    load_s = served.metric("omni_load_seconds")
    print(f"load {load_s:.2f} s")
    for name, seeds in (("the same voice", [0] * 5), ("a new voice", [1, 2, 3])):
        seconds = median(map(served.begin, seeds))
        print(f"another conversation, with {name}: {1000 * seconds:.0f} ms, {seconds / load_s:.3f} of the load time")
    ways = {
        "direct": lambda: direct(engine, frame),
        "http": lambda: served.stages(served.over_http),
        "socket": lambda: served.stages(served.over_socket),
    }
    served.post("break", reason="duplex_stop")
    runs = interleave(ways, rounds)
    print(f"{'ms a frame':12}{'stages':>12}{'served / direct':>24}{'to speech':>12}{'served / direct':>24}")
    for name, each in runs.items():
        line = f"{name:12}"
        for column in ("stages", "to speech"):
            ratio = "" if name == "direct" else ratio_of(column, each, runs["direct"], digits=3)
            line += f"{1000 * median_of(column, each) / FRAMES:12.0f}{ratio:>24}"
        print(line)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="the LLM file of a seeded bundle")
    parser.add_argument("--rounds", type=int, default=6)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model = args.model.resolve()
        image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (96, 54, 3), np.uint8)).resize((540, 960))
        for suffix in ("png", "jpg"):
            image.save(folder / f"picture.{suffix}")
        # The engine loads first, so that the server's load time is that of a warm disk cache.
        command = "serve", "-m", model, "--port", 0, "--conversations", 1
        with open_engine(Settings(model=model)) as engine, started(folder, *command) as server:
            served = Served(url_when_ready(server), folder)
            served.begin(0)
            measure(served, engine, Frame(SILENCE, (read_picture(folder / "picture.png"),)), args.rounds)


if __name__ == "__main__":
    main()
