import errno
import os
import shutil
import subprocess
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from helpers import converse, quiet

from omni_pipeline import OmniError, Settings, Speech, open_engine
from omni_pipeline.weights.cache import cache_folder, derived


@pytest.fixture
def derive(tmp_path):
    def run(version=1):
        def write(path):
            run.builds += 1
            path.write_bytes(run.source.read_bytes().upper())

        return derived(run.source, "copy", version, write)

    run.source, run.builds = tmp_path / "source", 0
    run.source.write_text("one")
    return run


def test_it_is_made_once_even_by_several_at_a_time(derive):
    with ThreadPoolExecutor(4) as pool:
        assert {path.read_text() for path in pool.map(derive, [1] * 8)} == {"ONE"}
    assert derive.builds == 1


def test_it_is_made_again_for_another_version_or_source_or_after_damage(derive):
    derive()
    derive(2).write_text("ON3")
    assert (derive(2).read_text(), derive.builds) == ("ONE", 3)
    dates = derive.source.stat()
    derive.source.write_text("two")
    os.utime(derive.source, ns=(dates.st_atime_ns, dates.st_mtime_ns))
    assert derive(2).read_text() == "TWO"


def bytes_read_by(work):
    before = psutil.Process().io_counters().read_chars
    work()
    return psutil.Process().io_counters().read_chars - before


def test_a_start_reads_little_of_a_large_file_and_still_finds_one_changed_byte(derive):
    derive.source.write_bytes(b"a" * (32 << 20))
    path = derive()
    assert bytes_read_by(derive) < 2 << 20
    dates = path.stat()
    with path.open("r+b") as file:
        file.seek(300_001)  # between the places that are sampled
        file.write(b"?")
    os.utime(path, ns=(dates.st_atime_ns, dates.st_mtime_ns))
    assert (b"?" in derive().read_bytes(), derive.builds) == (False, 2)


@pytest.mark.parametrize(("contents", "builds"), [("ONE", 1), ("ON3", 2)])
def test_a_cache_with_only_a_checksum_is_used_if_it_is_whole(derive, contents, builds):
    path = derive()
    assert path.with_suffix(".seal").read_text().endswith(f" {zlib.crc32(b'ONE')}")
    path.with_suffix(".stamp").unlink()
    path.write_text(contents)
    assert (derive().read_text(), derive.builds, path.with_suffix(".stamp").exists()) == ("ONE", builds, True)


@pytest.mark.slow
def test_the_cache_can_be_deleted_under_an_open_engine(tiny, tmp_path, monkeypatch):
    def speech():
        return [event.samples.tobytes() for event in converse(engine, quiet(3)) if isinstance(event, Speech)]

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with open_engine(Settings(model=tiny, vision=False, force_listen_count=0, llm_quant="int8")) as engine:
        before = speech()
        shutil.rmtree(cache_folder())
        assert speech() == before != []


@pytest.mark.parametrize(
    "error", [OSError(errno.ENOSPC, "No space left on device"), OSError("9 requested and 1 written")]
)
def test_a_failed_write_leaves_nothing_to_be_mistaken_for_the_file(derive, error):
    def full_disk(path):
        path.write_text("O")
        raise error

    with pytest.raises(OmniError, match=r"(No space left on device|the disk may be full .*); XDG_CACHE_HOME"):
        derived(derive.source, "copy", 1, full_disk)
    assert derive().read_text() == "ONE"


WRITER = """
import logging, sys
from pathlib import Path
from omni_pipeline.weights import cache
cache._QUIET_WAIT_S = 0.05
logging.basicConfig(stream=sys.stdout, level="INFO", format="%(message)s")
def write(path):
    with path.open("xb", 0) as file:
        file.write(b"O")
        file.write(input("writing\\n").encode())
print(cache.derived(Path(sys.argv[1]), "copy", 1, write).read_text())
"""


@pytest.mark.parametrize("killed", [False, True])
def test_a_second_process_waits_for_the_first_and_takes_over_if_that_is_killed(derive, killed):
    command = [sys.executable, "-u", "-c", WRITER, derive.source]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as first:
        assert first.stdout.readline() == "writing\n"
        with subprocess.Popen(command, **pipes) as second:
            assert second.stdout.readline().startswith("waiting for another process")
            if killed:
                first.kill()
            else:
                assert first.communicate("NE\n")[0] == "ONE\n"
            assert second.communicate("NE\n")[0] == "writing\n" * killed + "ONE\n"
    assert (derive().read_text(), derive.builds) == ("ONE", 0)
