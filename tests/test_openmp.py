"""How OpenMP waits, as its own library reports it in a new process."""

import os
import re
import subprocess
import sys

import pytest


def reported(library, **variables):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("OMP_", "GOMP_"))}
    done = subprocess.run(
        [sys.executable, "-c", f"import omni_pipeline, {library}"],
        env=inherited | variables | {"OMP_DISPLAY_ENV": "VERBOSE"},
        capture_output=True,
        text=True,
        check=True,
    )
    said = dict(re.findall(r"(\w+) = '(\w+)'", done.stderr))
    if "GOMP_SPINCOUNT" not in said and not os.environ.get("CI"):
        pytest.skip(f"this {library} does not use GNU's OpenMP")
    return said["OMP_WAIT_POLICY"], int(said["GOMP_SPINCOUNT"])


@pytest.mark.parametrize("library", ["llama_cpp", "torch"])
def test_a_team_spins_at_barriers_but_no_longer_than_by_default_when_idle(library):
    assert reported(library) == ("ACTIVE", 300_000)


def test_the_users_own_choice_stands():
    assert reported("llama_cpp", OMP_WAIT_POLICY="passive") == ("PASSIVE", 0)
    assert reported("llama_cpp", GOMP_SPINCOUNT="5") == ("PASSIVE", 5)
