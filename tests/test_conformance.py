"""The makers' outputs and the scripted conversation, on the small bundle in the official layout."""

import subprocess
import sys

import numpy as np
import pytest
import soundfile
import torch
from helpers import REPLY, loud, quiet, write_wav

from omni_pipeline.backends.builtin.whisper import Apm


@pytest.mark.slow
def test_every_conformance_case(shared, small):
    done = subprocess.run([sys.executable, shared / "conformance/check.py", small], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    assert done.stdout.count("ok  ") >= 11


@pytest.mark.slow
@pytest.mark.parametrize("fixed", ["false", "true"])
def test_the_torch_backends_decoders(shared, small, fixed):
    command = [sys.executable, shared / "conformance/check.py", small, "--only", "llm", "llm_window", "tts"]
    command += ["--", "--backend", "torch", "--set", f"fixed_shapes={fixed}"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    assert done.stdout.count("ok  ") == 3


@pytest.mark.slow
def test_the_script_and_its_speech_at_both_depths(cli, small, tmp_path):
    recording = write_wav(tmp_path / "in.wav", loud(5), quiet(7), loud(1))
    speech = []
    for depth, interval in ((1, 0), (16, 200)):
        words = ("--tts-queue", depth, "--stream-interval", interval, "-o", tmp_path)
        assert cli("duplex", "-m", small, "--input", recording, *words)[0] == 0
        lines = (tmp_path / "transcript.txt").read_text().splitlines()
        assert lines == [f"assistant: {REPLY}", "assistant: Hello there, friend please go ahead"]
        speech.append(soundfile.read(tmp_path / "reply.wav", dtype="int16")[0])
    assert len(speech[0]) == 960 * (103 + 53)
    assert np.array_equal(*speech)


def test_probe_names_a_bad_case(refused, tiny, tmp_path):
    case, words = tmp_path / "case.npz", ("-m", tiny, "--out", tmp_path / "out.npz", "--in")
    assert "No such file" in refused("probe", "llm", *words, case)
    case.write_text("text")
    assert "not an .npz archive" in refused("probe", "llm", *words, case)
    np.savez(case, pcm=np.zeros((1, 16000), np.int16))
    assert "needs an array named 'keep'" in refused("probe", "apm", *words, case)


@pytest.mark.parametrize(
    ("work", "cause"),
    [
        (lambda: np.empty(1 << 60, np.uint8), "the apm module ran out of memory"),
        (lambda: torch.empty(1 << 60, dtype=torch.uint8), "the apm module ran out of memory"),
        (lambda: torch.ones(2) @ torch.ones(3), "case.npz: RuntimeError: inconsistent tensor size"),
        (lambda: {}["layer"], "case.npz: KeyError: 'layer'"),
    ],
)
def test_probe_names_the_cause_of_a_modules_failure(refused, tiny, tmp_path, monkeypatch, work, cause):
    monkeypatch.setattr(Apm, "stream", lambda *_: work())
    np.savez(tmp_path / "case.npz", pcm=np.zeros((1, 16000), np.int16), keep=[0])
    assert cause in refused("probe", "apm", "-m", tiny, "--in", tmp_path / "case.npz", "--out", tmp_path / "out.npz")
