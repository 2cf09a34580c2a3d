import os
import shutil
import subprocess
import sys
import threading

import pytest
from helpers import SHARED, loud, quiet, unavailable, write_wav
from hypothesis import settings

from omni_pipeline import OmniError
from omni_pipeline.commands import main
from omni_pipeline.lite.models import find_models
from omni_pipeline.minicpm.bundle import LLM_FILE

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def own_environment(tmp_path_factory):
    """No setting comes from the developer's shell, and derived files stay out of their cache."""
    from huggingface_hub import constants

    cache = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", constants.HF_HOME)
        patch.setenv("XDG_CACHE_HOME", str(cache))
        for name in [name for name in os.environ if name.startswith("OMNI_") and name != "OMNI_ROOT"]:
            patch.delenv(name)
        yield
    shutil.rmtree(cache)


@pytest.fixture(autouse=True)
def no_thread_left():
    before = set(threading.enumerate())
    yield
    for thread in set(threading.enumerate()) - before:
        if thread.name.startswith("omni-"):
            thread.join(30)
            assert not thread.is_alive(), f"{thread.name} outlived its test"


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    assert main(["synth", str(folder), "--size", "tiny"]) == 0
    return folder / LLM_FILE


@pytest.fixture
def linked_tiny(tiny, tmp_path):
    """The tiny bundle as links, so that a test can replace one file."""
    shutil.copytree(tiny.parent, tmp_path / "bundle", copy_function=os.symlink)
    return tmp_path / "bundle" / LLM_FILE


@pytest.fixture(scope="session")
def question(tmp_path_factory):
    return write_wav(tmp_path_factory.mktemp("input") / "loud-then-quiet.wav", loud(5), quiet(5))


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        unavailable("needs ../shared")
    return SHARED


@pytest.fixture(scope="session")
def small(shared, tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    subprocess.run(
        [sys.executable, "-B", shared / "conformance/make_bundle.py", folder], check=True, capture_output=True
    )
    yield folder / LLM_FILE
    shutil.rmtree(folder)


@pytest.fixture(scope="session")
def lite_models():
    try:
        return find_models()
    except OmniError as error:
        unavailable(f"needs lite's models: {error}")


@pytest.fixture
def cli(capfd):
    """Run a command in this process: its exit code, output and error lines."""

    def run(*words):
        capfd.readouterr()
        try:
            code = main([str(word) for word in words])
        except SystemExit as exit:
            code = exit.code
        out, err = capfd.readouterr()
        return code, out, err.splitlines()

    return run


@pytest.fixture
def refused(cli):
    """Run a command that must fail with a single line, and return that line."""

    def run(*words):
        code, _, lines = cli(*words)
        assert code not in (0, None)
        assert len(lines) == 1, lines
        return lines[0]

    return run
