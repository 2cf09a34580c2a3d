"""`download` against a hub on loopback, and against one small repository of the real hub."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from helpers import unavailable

from omni_pipeline import OmniError
from omni_pipeline.minicpm.bundle import FILES
from omni_pipeline.weights.hub import look_up


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        data = self.server.files.get(self.path.replace("/resolve/main", ""))
        start = int(self.headers.get("Range", "bytes=0-")[6:-1])
        self.send_response(404 if data is None else 206 if start else 200)
        data = data or b""
        self.send_header("Content-Length", str(len(data) - start))
        self.send_header("ETag", hashlib.sha256(data).hexdigest())
        self.send_header("X-Repo-Commit", "0" * 40)
        if start:
            self.send_header("Content-Range", f"bytes {start}-{len(data) - 1}/{len(data)}")
        self.end_headers()
        return start, data

    def do_GET(self):
        start, data = self.do_HEAD()
        self.server.starts += [start] * bool(data)
        self.wfile.write(self.server.spoil(data[start:]))

    def log_message(self, *_):
        pass


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files, server.starts, server.spoil = {}, [], bytes
        server.environment = os.environ | {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "NO_PROXY": "*"}
        server.environment |= {"HF_HUB_DISABLE_IMPLICIT_TOKEN": "1", "HF_HUB_OFFLINE": "0"}
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


def command(*words):
    return [sys.executable, "-m", "omni_pipeline", "download", *words]


def download(hub, *words):
    return subprocess.run(command(*words), env=hub.environment, capture_output=True, text=True)


def test_the_release_arrives_in_its_layout_and_only_once(hub, tmp_path):
    names = [*FILES.values(), "MiniCPM-o-4_5-Q8_0.gguf"]
    hub.files = {f"/openbmb/MiniCPM-o-4_5-gguf/{name}": name.encode() for name in names}
    hub.files["/openbmb/MiniCPM-o-4_5/tokenizer_config.json"] = b"tokenizer_config.json"
    for _ in range(2):
        assert download(hub, tmp_path, "--quant", "q8_0").returncode == 0
    assert all((tmp_path / name).read_text() == name for name in [*names, "tokenizer_config.json"])
    assert len(hub.starts) == 11


@pytest.mark.slow
def test_a_killed_download_resumes(hub, tmp_path):
    data, killed = os.urandom(25 << 20), threading.Event()
    hub.files = {"/a/b/big": data}
    words = (tmp_path, "--repo", "a/b", "--files", "big")

    class Stalls(Hub):
        def do_GET(self):
            if data := self.do_HEAD()[1]:
                with suppress(ConnectionError):
                    self.wfile.write(data[:-100])
                killed.wait(60)

    hub.RequestHandlerClass = Stalls
    with subprocess.Popen(command(*words), env=hub.environment, stdout=subprocess.DEVNULL) as child:
        while child.poll() is None and not any(path.stat().st_size for path in tmp_path.glob("*.partial")):
            killed.wait(0.05)
        child.kill()
    killed.set()
    assert not (tmp_path / "big").exists()
    hub.RequestHandlerClass = Hub
    assert "resuming" in download(hub, *words).stdout
    assert (tmp_path / "big").read_bytes() == data
    assert len(hub.starts) == 1 and hub.starts[0] > 0


@pytest.mark.parametrize(("name", "cause"), [("file", "checksum"), ("absent", "cannot fetch absent of a/b (HTTP 404)")])
def test_a_bad_download_is_named_and_not_kept(hub, tmp_path, name, cause):
    hub.files, hub.spoil = {"/a/b/file": b"data"}, bytes.upper
    done = download(hub, tmp_path, "--repo", "a/b", "--files", name)
    (line,) = done.stderr.splitlines()
    assert (done.returncode, cause in line, list(tmp_path.glob(f"{name}*"))) == (1, True, [])


@pytest.mark.slow
def test_a_full_disk_is_named_and_the_download_resumes_from_a_hub_that_ignores_ranges(hub, tmp_path):
    class Whole(Hub):
        def do_GET(self):
            del self.headers["Range"]
            super().do_GET()

    hub.files, hub.RequestHandlerClass = {"/a/b/big": os.urandom(1 << 20)}, Whole
    words = (tmp_path, "--repo", "a/b", "--files", "big")
    limited = ["sh", "-c", 'ulimit -f 512 && exec "$@"', "sh", *command(*words)]
    done = subprocess.run(limited, env=hub.environment, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (1, "error: cannot store big of a/b: File too large\n")
    assert "resuming" in download(hub, *words).stdout
    assert (tmp_path / "big").read_bytes() == hub.files["/a/b/big"]


@pytest.mark.slow
def test_a_small_repository_of_the_real_hub(cli, tmp_path):
    try:
        look_up("openai/whisper-tiny", "config.json")
    except OmniError:
        unavailable("needs Hugging Face")
    assert cli("download", tmp_path, "--repo", "openai/whisper-tiny", "--files", "config.json")[0] == 0
    assert json.loads((tmp_path / "config.json").read_text())["model_type"] == "whisper"
