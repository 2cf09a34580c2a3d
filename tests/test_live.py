"""The terminal's view, and `--mic` on a private PulseAudio server with a virtual microphone and speaker."""

import os
import pty
import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import numpy as np
import pytest
from helpers import transcribe, unavailable

from omni_pipeline.commands.duplex import SAMPLE
from omni_pipeline.media.microphone import EchoCanceller
from omni_pipeline.media.recording import read_voice

DUPLEX = [sys.executable, "-m", "omni_pipeline.duplex"]


@contextmanager
def running(command, **options):
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.fixture
def sound_card(tmp_path_factory):
    """The environment of a program whose default devices are the virtual ones."""
    if not all(map(shutil.which, ("pulseaudio", "paplay", "parec"))):
        unavailable("needs pulseaudio, pulseaudio-utils, libasound2-plugins and libportaudio2")
    home = tmp_path_factory.mktemp("pa")
    (home / "alsa.conf").write_text("pcm.!default { type pulse }\nctl.!default { type pulse }\n")
    environment = os.environ | {
        "PULSE_SERVER": f"unix:{home}/socket",
        "PULSE_SOURCE": "mouth.monitor",
        "PULSE_SINK": "speaker",
        "PULSE_COOKIE": str(home / "cookie"),
        "ALSA_CONFIG_PATH": str(home / "alsa.conf"),
    }
    modules = [f"null-sink sink_name={name} norewinds=1" for name in ("mouth", "speaker")]
    modules.append(f"native-protocol-unix socket={home}/socket auth-anonymous=1")
    command = ["pulseaudio", "-n", "--exit-idle-time=-1", "--disable-shm", *(f"--load=module-{m}" for m in modules)]
    private = dict.fromkeys(("HOME", "XDG_RUNTIME_DIR", "XDG_CONFIG_HOME"), str(home))
    with running(command, env=environment | private, stderr=subprocess.DEVNULL) as server:
        while not (home / "socket").exists():
            assert server.poll() is None
            time.sleep(0.05)
        yield environment


@contextmanager
def ear(environment):
    """What the speaker plays, a tenth of a second at a time, for two minutes at most."""
    command = [
        "parec",
        "-d",
        "speaker.monitor",
        "--format=float32le",
        "--rate=16000",
        "--channels=1",
        "--latency-msec=50",
    ]
    with running(command, env=environment, stdout=subprocess.PIPE) as process:
        yield (np.frombuffer(process.stdout.read(6400), np.float32) for _ in range(1200))


def test_the_loudspeakers_echo_is_taken_out_and_the_users_voice_is_not():
    voice = read_voice(SAMPLE, 48000)
    played = np.concatenate([voice[::-1]] * 3 + [np.zeros_like(voice)])
    room = np.random.default_rng(0).normal(0, 0.01, 2400) * np.exp(-np.arange(2400) / 500)
    room[0] = 0.5
    heard = np.roll(np.convolve(played, room, "full")[: len(played)], 4800).astype(np.float32)
    heard[-len(voice) :] += voice
    cancel_echo = EchoCanceller(48000)
    left = np.concatenate([cancel_echo(heard[at:][:2205], played[at:][:2205]) for at in range(0, len(heard), 2205)])
    assert len(left) == pytest.approx(len(heard) / 3, abs=1000)
    *_, echo, user = (part.std() for part in np.array_split(left, 4))
    assert echo < 0.02 * voice.std()
    assert user > 0.7 * voice.std()


@pytest.mark.slow
def test_a_question_into_the_microphone_is_answered_on_the_speaker(lite_models, sound_card, tmp_path):
    with running([*DUPLEX, "--mic", "-o", tmp_path], env=sound_card, stdout=subprocess.PIPE, text=True) as process:
        assert any(line.startswith("Talk now") for line in process.stdout)
        with ear(sound_card) as blocks:
            subprocess.run(["paplay", "-d", "mouth", SAMPLE], env=sound_card, check=True)
            assert any("assistant:" in line for line in iter(process.stdout.readline, "") if "Paris" in line)
            heard = [next(block for block in blocks if block.any())]
            while len(heard) < 20 or np.any(heard[-20:]):
                heard.append(next(blocks))
        process.send_signal(signal.SIGINT)
        assert process.wait() == 0
    assert "Paris" in transcribe(np.concatenate(heard), 16000)
    assert "Paris" in (tmp_path / "transcript.txt").read_text()


@pytest.mark.slow
def test_an_interruption_flushes_the_speaker(sound_card):
    script = """
import numpy as np
from omni_pipeline import Interrupted, Speech
from omni_pipeline.media.microphone import Microphone
def tone(hz, seconds):
    samples = 0.5 * np.sin(2 * np.pi * hz * np.arange(24000 * seconds) / 24000)
    return Speech(samples=samples.astype(np.float32), rate=24000, turn=0, final=True)
with Microphone() as device:
    device.play(tone(400, 200))
    input()
    device.play(Interrupted())
    device.play(tone(1000, 5))
    input()
"""
    with ear(sound_card) as blocks, running([sys.executable, "-c", script], env=sound_card, stdin=subprocess.PIPE) as p:
        pitches = (10 * np.abs(np.fft.rfft(block)).argmax() for block in blocks)
        assert 400 in pitches
        os.write(p.stdin.fileno(), b"\n")
        assert 1000 in pitches


@pytest.mark.slow
def test_a_machine_without_a_microphone_says_so(tmp_path):
    (tmp_path / "alsa.conf").write_text("pcm.!default { type hw card 31 }\n")
    environment = os.environ | {
        "ALSA_CONFIG_PATH": str(tmp_path / "alsa.conf"),
        "PULSE_SERVER": f"unix:{tmp_path}/none",
    }
    done = subprocess.run([*DUPLEX, "--mic"], env=environment, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1
    assert re.fullmatch("error: --mic.*\n", done.stderr)


@pytest.mark.slow
def test_a_terminal_gets_the_live_view(tiny, question, tmp_path):
    ours, theirs = pty.openpty()
    command = [*DUPLEX, "-m", tiny, "--input", question, "--stream-interval", "300", "-o", tmp_path]
    shown = b""
    with running(
        command, stdout=theirs, stderr=theirs, env=os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    ) as process:
        os.close(theirs)
        with suppress(OSError), os.fdopen(ours, "rb", buffering=0) as terminal:
            while block := terminal.read(4096):
                shown += block
        assert process.wait() == 0
    text = re.sub(r"\x1b\[[0-9;?]*[a-zA-Z]", "", shown.decode())
    assert re.search(r"listen +[0-9.]+ s +compute RTF -", text)
    assert re.search(r"speak +[0-9.]+ s +compute RTF [0-9]", text)
    assert re.search(r"tts [#.]{4} [0-9]", text)
    assert "assistant: Hello there" in text
