"""`download` against both hubs' stand-ins on loopback, and against one small repository of Hugging Face."""

import json
import os
import socket
import subprocess
import sys
import threading
from contextlib import suppress

import pytest
from helpers import unavailable
from hubs import OPTIONAL, Hub, release

from omni_pipeline import OmniError
from omni_pipeline.minicpm.bundle import FILES
from omni_pipeline.weights.hub import look_up

pytest_plugins = ["hubs"]
on_each_hub = pytest.mark.parametrize("source", ["huggingface", pytest.param("modelscope", marks=pytest.mark.slow)])
REQUIRED = [*FILES.values(), "MiniCPM-o-4_5-Q8_0.gguf"]


def command(*words):
    return [sys.executable, "-m", "omni_pipeline", "download", *words]


def download(hub, *words):
    return subprocess.run(command(*words), env=hub.environment, capture_output=True, text=True)


def files_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("[!.]*") if path.is_file()}


@on_each_hub
def test_all_that_a_conversation_needs_arrives_from_one_hub_and_only_once(hub, tmp_path, source):
    hub.files = release(source, {name: name.encode() for name in [*REQUIRED, *OPTIONAL]})
    for _ in range(2):
        done = download(hub, tmp_path, "--quant", "q8_0", "--source", source)
        assert (done.returncode, "warning" in done.stderr) == (0, False), done.stderr
    assert files_in(tmp_path) == {*REQUIRED, *OPTIONAL}
    assert all((tmp_path / name).read_text() == name for name in [*REQUIRED, *OPTIONAL])
    assert len(hub.starts) == len(REQUIRED) + len(OPTIONAL)
    assert hub.asked == {source}


@pytest.mark.slow
@on_each_hub
def test_an_optional_files_failure_is_a_warning_and_a_second_try_adds_it(hub, tmp_path, source):
    absent, spoiled, *others = OPTIONAL
    contents = {name: name.encode() for name in [*REQUIRED, spoiled, *others]}
    hub.files = release(source, contents)
    hub.spoil = lambda data: data.upper() if data == spoiled.encode() else data
    done = download(hub, tmp_path, "--quant", "q8_0", "--source", source)
    first, second = [line for line in done.stderr.splitlines() if "warning: " in line]
    assert (done.returncode, files_in(tmp_path)) == (0, {*REQUIRED, *others})
    assert absent in first and "forbidden tokens" in first
    assert spoiled in second and "--ref-audio" in second
    assert "but for 2 optional" in done.stdout

    hub.files, hub.spoil = release(source, contents | {absent: b"{}"}), bytes
    assert download(hub, tmp_path, "--quant", "q8_0", "--source", source).stdout.count("fetching") == 2
    assert files_in(tmp_path) == {*REQUIRED, *OPTIONAL}


@pytest.mark.slow
def test_a_hub_that_cannot_be_reached_names_the_other(hub, tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        hub.environment["HF_ENDPOINT"] = f"http://127.0.0.1:{closed.getsockname()[1]}"
        done = download(hub, tmp_path)
    (line,) = done.stderr.splitlines()
    assert (done.returncode, "--source modelscope" in line, hub.asked) == (1, True, set())


@pytest.mark.slow
def test_what_one_hub_gave_the_other_does_not_fetch_again(hub, tmp_path):
    hub.files = {"/a/b/file": b"data"}
    words = tmp_path, "--repo", "a/b", "--files", "file", "--source"
    assert "fetching" in download(hub, *words, "huggingface").stdout
    assert "have" in download(hub, *words, "modelscope").stdout


@pytest.mark.slow
@on_each_hub
def test_a_killed_download_resumes(hub, tmp_path, source):
    data, killed = os.urandom(25 << 20), threading.Event()
    hub.files = {"/a/b/big": data}
    words = (tmp_path, "--repo", "a/b", "--files", "big", "--source", source)

    class Stalls(Hub):
        def send_file(self, data):
            with suppress(ConnectionError):
                self.wfile.write(data[:-100])
            killed.wait(60)

    hub.RequestHandlerClass = Stalls
    with subprocess.Popen(command(*words), env=hub.environment, stdout=subprocess.DEVNULL) as child:
        while child.poll() is None and not any((tmp_path / name).stat().st_size for name in files_in(tmp_path)):
            killed.wait(0.05)
        child.kill()
    killed.set()
    assert not (tmp_path / "big").exists()
    hub.RequestHandlerClass = Hub
    assert "resuming" in download(hub, *words).stdout
    assert (tmp_path / "big").read_bytes() == data
    assert len(hub.starts) == 1 and hub.starts[0] > 0
    assert files_in(tmp_path) == {"big"}


@on_each_hub
@pytest.mark.parametrize(("name", "cause"), [("file", "checksum"), ("absent", "cannot fetch absent of a/b (")])
def test_a_bad_download_is_named_and_replaces_nothing(hub, tmp_path, source, name, cause):
    hub.files, hub.spoil = {"/a/b/file": b"data"}, bytes.upper
    (tmp_path / name).write_text("the user's own")
    done = download(hub, tmp_path, "--repo", "a/b", "--files", name, "--source", source)
    (line,) = done.stderr.splitlines()
    assert (done.returncode, cause in line, files_in(tmp_path)) == (1, True, {name})
    assert (tmp_path / name).read_text() == "the user's own"


@pytest.mark.slow
def test_a_full_disk_is_named_and_the_download_resumes_from_a_hub_that_ignores_ranges(hub, tmp_path):
    class Whole(Hub):
        def begin_file(self, data):
            del self.headers["Range"]
            return super().begin_file(data)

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
