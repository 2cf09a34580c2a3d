"""A real server process, and clients of both protocols."""

import base64
import io
import json
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
import numpy as np
from helpers import ROOT, write_wav
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families
from websockets.sync.client import connect

PATIENCE_S = 120  # ends a hang; nothing is asserted about time
CHAT_REPLY = "That was my entire reply!"


def until(condition):
    deadline = time.monotonic() + PATIENCE_S
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result


def b64(data):
    return base64.b64encode(data if isinstance(data, bytes) else data.tobytes()).decode()


def samples(text):
    return np.frombuffer(base64.b64decode(text), np.float32)


def picture(kind="JPEG"):
    file = io.BytesIO()
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (90, 160, 3), np.uint8)).save(file, kind)
    return file.getvalue()


class Server:
    """Its working directory is `folder`, and its temporary directory lies inside that."""

    def __init__(self, folder, *flags, env=None, program=("-m", "omni_pipeline")):
        self.folder, self.lines = folder, []
        (folder / "temp").mkdir(parents=True, exist_ok=True)
        environ = os.environ | {"TMPDIR": str(folder / "temp"), "PYTHONPATH": str(ROOT)} | (env or {})
        self.process = subprocess.Popen(
            [sys.executable, *program, "serve", "--port", "0", *map(str, flags)],
            cwd=folder,
            env=environ,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self._reader = threading.Thread(target=lambda: self.lines.extend(self.process.stdout), daemon=True)
        self._reader.start()
        self.url = until(lambda: self._alive() and re.search(r"listening on (\S+)/", self.log))[1]
        self.http = httpx.Client(base_url=self.url, timeout=PATIENCE_S, trust_env=False)

    @property
    def log(self):
        return "".join(self.lines)

    def __enter__(self):
        try:
            until(lambda: self._alive() and self.http.get("/health").status_code == 200)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.wait()
        self.http.close()

    def wait(self):
        code = self.process.wait(PATIENCE_S)
        self._reader.join()
        self.process.stdout.close()
        return code

    def post(self, route, **body):
        return self.http.post(f"/v1/stream/{route}", json=body)

    def ok(self, route, **body):
        reply = self.post(route, **body)
        assert reply.status_code == 200, reply.text
        return reply.json()

    def init(self, **body):
        """Start a conversation, and return its output folder."""
        output = Path(tempfile.mkdtemp(dir=self.folder))
        self.ok("omni_init", **{"media_type": 2, "duplex_mode": True, "output_dir": str(output)} | body)
        return output

    def prefill(self, cnt, sound=None, image=False, **body):
        """Like the real clients, it deletes its files as soon as it has the reply."""
        wav, png = self.folder / "temp/input.wav", self.folder / "temp/input.png"
        body["audio_path_prefix"] = "" if sound is None else str(write_wav(wav, sound))
        if image:
            png.write_bytes(picture("PNG"))
            body["img_path_prefix"] = str(png)
        reply = self.ok("prefill", cnt=cnt, **body)
        wav.unlink(missing_ok=True)
        png.unlink(missing_ok=True)
        return reply

    def decode(self, **body):
        return events_of(self.post("decode", **body))

    def step(self, cnt, sound, **prefill):
        self.prefill(cnt, sound, **prefill)
        return self.decode()

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        found = [each for family in families for each in family.samples if each.name == name]
        return sum(each.value for each in found if labels.items() <= each.labels.items())

    def connect(self, query="", **options):
        return connect(self.url.replace("http", "ws") + "/backend" + query, proxy=None, max_size=None, **options)

    @contextmanager
    def session(self, query="", **payload):
        with self.connect(query) as socket:
            client = Client(socket)
            client.send({"type": "session.init", "payload": payload})
            client.created = client.receive()
            yield client

    def _alive(self):
        assert self.process.poll() is None, (self.wait(), self.log)
        return True


class Client:
    def __init__(self, socket):
        self.socket = socket

    def send(self, message):
        self.socket.send(json.dumps(message))

    def append(self, sound=None, **fields):
        self.send({"type": "input.append", "input": fields | ({} if sound is None else {"audio": b64(sound)})})

    def receive(self):
        event = json.loads(self.socket.recv(PATIENCE_S))
        assert {"type", "session_id", "server_send_ts"} <= event.keys()
        return event

    def through(self, last):
        """The events up to the first of this type or kind."""
        events = [self.receive()]
        while last not in (events[-1]["type"], events[-1].get("kind")):
            assert events[-1]["type"] != "session.closed", events[-1]
            events.append(self.receive())
        return events


def events_of(reply):
    assert reply.status_code == 200, reply.text
    assert reply.headers["content-type"].startswith("text/event-stream")
    *lines, done = [line.removeprefix("data: ") for line in reply.text.splitlines() if line]
    assert done == "[DONE]"
    return [json.loads(line) for line in lines]


def said(events):
    """The text of a decode's events, or of a socket's deltas."""
    return "".join(each.get("content", each.get("text", "")) for each in events if each.get("type") != "response.done")


def kinds(events):
    return [event.get("kind", event["type"]) for event in events]


def records(output, kind):
    lines = (output / "stage_timing.jsonl").read_text().splitlines()
    return [record for record in map(json.loads, lines) if record["event"] == kind]


def wavs(folder):
    return sorted((folder / "tts_wav").glob("wav_*.wav"), key=lambda path: int(path.stem[4:]))


def flag(folder):
    path = folder / "tts_wav/generation_done.flag"
    return path.exists() and path.read_text()
