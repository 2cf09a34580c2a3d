"""The reference voice that `download` puts beside the model."""

import json
import re

import pytest
from helpers import loud, quiet, write_wav

from omni_pipeline.commands.doctor import software

pytestmark = pytest.mark.slow


def test_it_is_the_default_and_its_absence_is_a_warning(cli, linked_tiny, tmp_path):
    recording = write_wav(tmp_path / "in.wav", quiet(1))

    def start(*words):
        """The prompt's voice by the report, whether a warning was given, and the positions that the LLM holds."""
        common = "--input", recording, "--stream-interval", 0, "--no-tts", "-o", tmp_path / "out"
        code, out, errors = cli("duplex", "-m", linked_tiny, *common, *words)
        assert code == 0, errors
        report = json.loads((tmp_path / "out/perf_report.json").read_text())
        voice = report["omni_pipeline"]["facts"]["reference voice"]
        return voice, "warning: the prompt has no reference voice" in out, report["frames"][0]["n_past_after"]

    voice, warned, plain = start()
    assert (voice, warned) == ("none", True)

    (linked_tiny.parent / "assets").mkdir()
    default = write_wav(linked_tiny.parent / "assets/HT_ref_audio.wav", loud(2))
    voice, warned, positions = start()
    assert (voice, warned, positions >= plain + 20) == (str(default), False, True)

    own = write_wav(tmp_path / "own.wav", loud(3))
    assert start("--ref-audio", own) == (str(own), False, positions + 10)


def test_doctor_finds_one_that_is_missing_or_damaged(cli, linked_tiny, monkeypatch):
    monkeypatch.setattr(software, "_python", lambda *_: '{"version": "0.3.38", "kinds": [], "patched": false}')

    def level():
        return re.search(r"^(\w+) +reference ", cli("doctor", "--device", "cpu", "-m", linked_tiny)[1], re.M)[1]

    assert level() == "warning"
    path = linked_tiny.parent / "assets/HT_ref_audio.wav"
    path.parent.mkdir()
    path.write_text("version https://git-lfs.github.com/spec/v1\n")
    assert level() == "error"
    write_wav(path, loud(1))
    assert level() == "ok"
