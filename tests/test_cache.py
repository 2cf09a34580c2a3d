import errno
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from omni_pipeline import OmniError
from omni_pipeline.weights.cache import derived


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
