"""A stand-in on loopback for Hugging Face and for ModelScope, as each one's own client calls it. PYTEST_DONT_REWRITE"""

import hashlib
import json
import os
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import pytest

# In the makers' PyTorch release. All other files are in the GGUF one.
OPTIONAL = (
    "tokenizer_config.json",
    "assets/HT_ref_audio.wav",
    "assets/token2wav/speech_tokenizer_v2_25hz.onnx",
    "assets/token2wav/campplus.onnx",
)


def release(source, contents):
    """The hub's files by their paths. The two hubs spell the owner differently."""
    owner = {"huggingface": "openbmb", "modelscope": "OpenBMB"}[source]
    repos = {name: "MiniCPM-o-4_5" if name in OPTIONAL else "MiniCPM-o-4_5-gguf" for name in contents}
    return {f"/{owner}/{repos[name]}/{name}": data for name, data in contents.items()}


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.begin_file(self.wanted())

    def do_GET(self):
        if listing := re.match(r"/api/v1/models(/[^/]+/[^/]+/)repo/files\?", self.path):
            self.list_files(listing[1])
            return
        start, data = self.begin_file(self.wanted())
        if data:
            self.send_file(data[start:])

    def wanted(self):
        url = urlsplit(self.path)
        if found := re.fullmatch(r"/api/v1/models(/[^/]+/[^/]+/)repo", url.path):
            self.server.asked.add("modelscope")
            return self.server.files.get(found[1] + parse_qs(url.query)["FilePath"][0])
        self.server.asked.add("huggingface" if "/resolve/main/" in url.path else url.path)
        return self.server.files.get(url.path.replace("/resolve/main", ""))

    def begin_file(self, data):
        self.start = start = int(self.headers.get("Range", "bytes=0-")[6:-1])
        self.send_response(404 if data is None else 206 if start else 200)
        data = data or b""
        self.send_header("Content-Length", str(len(data) - start))
        self.send_header("ETag", hashlib.sha256(data).hexdigest())
        self.send_header("X-Repo-Commit", "0" * 40)
        if start:
            self.send_header("Content-Range", f"bytes {start}-{len(data) - 1}/{len(data)}")
        self.end_headers()
        return start, data

    def send_file(self, data):
        self.server.starts.append(self.start)
        self.wfile.write(self.server.spoil(data))

    def list_files(self, repo):
        files = [
            {
                "Path": path.removeprefix(repo),
                "Type": "blob",
                "Size": len(data),
                "Sha256": hashlib.sha256(data).hexdigest(),
            }
            for path, data in self.server.files.items()
            if path.startswith(repo)
        ]
        body = json.dumps({"Code": 200, "Success": True, "Data": {"Files": files}}).encode()
        self.send_response(200 if files else 404)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path_factory):
    """Under its `environment`, both clients reach this server and no other."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files, server.starts, server.asked, server.spoil = {}, [], set(), bytes
        url, home = f"http://127.0.0.1:{server.server_port}", str(tmp_path_factory.mktemp("modelscope"))
        server.environment = {name: value for name, value in os.environ.items() if "MODELSCOPE" not in name}
        server.environment |= {"HF_ENDPOINT": url, "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1", "HF_HUB_OFFLINE": "0"}
        server.environment |= {"HF_HUB_DISABLE_TELEMETRY": "1", "TQDM_DISABLE": "1", "NO_PROXY": "*"}
        server.environment |= {"MODELSCOPE_ENDPOINT": url, "MODELSCOPE_HOME": home, "MODELSCOPE_CACHE": home}
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        yield server
        server.shutdown()
