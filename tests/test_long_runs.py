"""Minutes of conversation on the tiny bundle. benchmarks/soak.py has the longer runs."""

import json
import os
import re
import socket
import subprocess
import sys

import numpy as np
import pytest
import soundfile
from helpers import REPLY, ROOT, converse, only, quiet, speech_of, text_of, write_wav
from stand_ins import mute_vocoder, never_stop_talking

from omni_pipeline import Decision, Frame, OmniError, Settings, Speech, open_engine
from omni_pipeline.minicpm.hearing import Hearing
from omni_pipeline.minicpm.sight import Sight


def soak(*words, **environment):
    command = [sys.executable, ROOT / "benchmarks/soak.py", *map(str, words)]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout
    return done.stdout


@pytest.mark.slow
def test_from_36_frames_to_360_every_reply_is_whole_and_memory_is_flat(tiny):
    assert f"11 times, {960 * 103} samples: {REPLY}" in soak("window", tiny)


@pytest.mark.slow
def test_a_server_stays_the_same_over_many_conversations_beside_a_dead_proxy(tiny):
    with socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        proxy = f"http://127.0.0.1:{dead.getsockname()[1]}"
        shown = soak(
            "server", tiny, "--conversations", 40, HTTP_PROXY=proxy, http_proxy=proxy, NO_PROXY="", no_proxy=""
        )
    assert shown.splitlines()[-1].split()[0] == "40"


@pytest.mark.slow
def test_200_seconds_of_one_token_and_silence_run_whole_and_void_the_figures(cli, tiny, tmp_path, monkeypatch):
    never_stop_talking(monkeypatch, tiny)
    mute_vocoder(monkeypatch)
    write_wav(tmp_path / "in0000.wav", quiet(203))
    code, shown, _ = cli(
        "duplex", "-m", tiny, "--test", tmp_path / "in", 1, "--stream-interval", 0, "-c", 256, "-o", tmp_path
    )
    assert (code, soundfile.info(tmp_path / "reply.wav").frames) == (0, 960 * (25 * 200 + 3))
    assert shown.count("warning: Turns whose audio is silent") == shown.count("warning: The output is stuck") == 1
    assert cli("analyze", tmp_path, "--strict", "--json", tmp_path / "analysis.json")[0]
    warnings = json.loads((tmp_path / "analysis.json").read_text())["warnings"]
    assert {"stuck_output", "silent_audio"} <= {warning["code"] for warning in warnings}


@pytest.mark.slow
def test_for_five_minutes_each_unit_gets_its_own_seconds_sound_and_picture(tiny, monkeypatch):
    sound, packet, seen, heard = np.random.default_rng(0).normal(0, 0.1, 300 * 16000).astype(np.float32), 3331, [], []
    second = Hearing.second
    packets = []
    for start in range(0, len(sound), packet):
        number = start // 8000  # two pictures a second, each with the first packet that begins in its time
        picture = np.full((20 + number % 7, 30 + number % 11, 3), (number // 256, number % 256, 0), np.uint8)
        packets.append(Frame(sound[start : start + packet], (picture,) * (start % 8000 < packet)))
    with open_engine(Settings(model=tiny, device="cpu", speech=False, context=512)) as engine:
        monkeypatch.setattr(Sight, "tiles", lambda _, picture, slices: [picture[0, 0].tolist()])
        monkeypatch.setattr(Sight, "encode", lambda _, tile: seen.append(tile) or np.zeros((4, 512), np.float32))
        monkeypatch.setattr(Hearing, "second", lambda self, samples: heard.append(samples) or second(self, samples))
        events = converse(engine, *packets)
    assert [256 * high + low for high, low, _ in seen] == list(range(1, 600, 2))
    assert np.array_equal(np.concatenate(heard), sound)
    assert [event.state for event in events] == ["listen"] * 300  # so no second's sound was lost on the way


@pytest.mark.parametrize("spare", [0, 1, 19, 40])
def test_any_context_that_holds_the_prompt_and_a_unit_slides_without_losing_speech(tiny, monkeypatch, spare):
    least = Settings(model=tiny, device="cpu", vision=False, speech=False, context=1)
    with open_engine(least) as engine, pytest.raises(OmniError, match="too small") as refusal:
        engine.start()
    context = int(str(refusal.value).partition("this needs ")[2].partition(";")[0]) + spare
    mute_vocoder(monkeypatch)
    with open_engine(Settings(model=tiny, device="cpu", vision=False, context=context)) as engine:
        events = converse(engine, quiet(13))
    spoken, turns = (
        [event for event in only(Decision, events) if event.text],
        sum(e.final for e in only(Speech, events)),
    )
    assert len(speech_of(events)) == 960 * (25 * len(spoken) + 3 * turns) > 0
    assert max(event.positions for event in only(Decision, events)) <= context
    assert spare < 19 or text_of(events) == REPLY * 2  # the script needs the unit before, of up to 19 positions


def test_every_row_of_the_table_of_limits_names_tests_that_exist():
    table = (ROOT / "docs/limits.md").read_text().partition("\n## ")[0]
    rows = [re.findall(r"`(\w+)`", line.split("|")[-2]) for line in table.splitlines() if line.startswith("| ")][1:]
    tests = [
        name for path in (ROOT / "tests").rglob("*.py") for name in re.findall(r"def (test_\w+)", path.read_text())
    ]
    assert rows and all(rows)
    assert [name for row in rows for name in row if not any(name in test for test in tests)] == []
