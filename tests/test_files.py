import subprocess
import sys

from omni_pipeline.files import replacing

KILLED = """
import os, pathlib, sys
from omni_pipeline.files import replacing
with replacing(pathlib.Path(sys.argv[1])) as partial:
    partial.write_text("half")
    os._exit(1)
"""


def test_two_writers_of_one_file_each_write_a_whole_one(tmp_path):
    path = tmp_path / "voice.gguf"
    with replacing(path) as first, first.open("wb", buffering=0) as file:
        file.write(b"the first ")
        with replacing(path) as second:
            second.write_text("the second")
        assert path.read_text() == "the second"
        file.write(b"one")
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "the first one")


def test_the_next_writer_removes_what_a_killed_one_left_and_nothing_else(tmp_path):
    path, download = tmp_path / "a[1].gguf", tmp_path / "a[1].gguf.0123456789ab.partial"
    download.touch()
    subprocess.run([sys.executable, "-c", KILLED, path])
    assert len(list(tmp_path.iterdir())) == 2
    with replacing(path) as partial:
        partial.write_text("whole")
    assert sorted(tmp_path.iterdir()) == [path, download]
