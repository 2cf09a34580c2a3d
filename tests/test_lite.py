"""`lite` on its trained weights: the only tests in which the words matter."""

import json
import os
import re
import shutil
import subprocess
import sys
import textwrap

import numpy as np
import pytest
import soundfile
from helpers import ROOT, converse, only, quiet, speech_of, text_of, transcribe
from lite_inputs import sound_of

from omni_pipeline import Decision, Frame, Heard, Interrupted, OmniError, Settings, Speech, open_engine
from omni_pipeline.commands.duplex import SAMPLE


@pytest.fixture(scope="module")
def engine(lite_models):
    with open_engine(Settings(vision=False)) as engine:
        yield engine


def talk(engine, *parts, **options):
    return converse(engine, *parts, finish_reply=True, **options)


@pytest.mark.slow
def test_the_default_command_speaks_the_right_answer(lite_models, tmp_path):
    command = [sys.executable, "-m", "omni_pipeline.duplex", "--tts-queue", "16"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Paris" in transcribe(*soundfile.read(tmp_path / "output/reply.wav"))
    user, assistant = (tmp_path / "output/transcript.txt").read_text().splitlines()
    assert re.fullmatch("user: .*capital of France.*", user)
    assert re.fullmatch("assistant: .*Paris.*", assistant)
    assert json.loads((tmp_path / "output/perf_report.json").read_text())["omni_pipeline"]["engine"] == "lite"
    assert done.stdout.startswith("engine lite")
    assert all(word in done.stdout for word in ("RTF", "irst audio", "output"))
    assert "\x1b" not in done.stdout
    assert [line for line in done.stderr.splitlines() if "converting" not in line] == []


@pytest.mark.slow
def test_the_readme_example(lite_models, tmp_path):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    shutil.copy(SAMPLE, tmp_path / "question.wav")
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(example)], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "Paris" in done.stdout


@pytest.mark.slow
def test_talking_over_the_story_stops_it(cli, lite_models, shared, tmp_path):
    words = ("--input", shared / "inputs/speech/barge-in.wav", "--stream-interval", 0, "-o", tmp_path)
    assert cli("duplex", *words)[0] == 0
    (cut,) = json.loads((tmp_path / "perf_report.json").read_text())["interruptions"]
    assert 8.3 < cut["frame"] / 10 <= 8.8
    samples, rate = soundfile.read(tmp_path / "reply.wav")
    story, answer = np.split(samples, [round(cut["heard_s"] * rate)])
    assert len(story) > 2 * rate
    assert "Rome" in transcribe(answer, rate)
    assert len(answer) < 6 * rate
    lines = (tmp_path / "transcript.txt").read_text().splitlines()
    assert [line.split(":")[0] for line in lines] == ["user", "assistant"] * 2
    assert len(lines[1].split()) - 1 == pytest.approx(len(transcribe(story, rate).split()), abs=2)


@pytest.mark.slow
def test_a_cough_does_not_stop_the_reply(engine):
    burst = np.random.default_rng(0).normal(0, 0.3, 4800) * np.exp(-np.arange(4800) / 1600)
    syllable = sound_of(SAMPLE)[np.abs(sound_of(SAMPLE)).argmax() :][:1600]
    plain = talk(engine, sound_of(SAMPLE))
    spoken = [event.frame for event in only(Decision, plain) if event.state == "speak"]
    for noise in (burst.astype(np.float32), syllable):
        sound = np.concatenate([sound_of(SAMPLE), quiet(5)])
        sound[1600 * (spoken[0] + 5) :][: len(noise)] += noise
        events = talk(engine, sound)
        assert not only(Interrupted, events)
        assert np.array_equal(speech_of(events), speech_of(plain))


def test_forced_listening_cuts_the_reply(engine):
    plain = talk(engine, sound_of(SAMPLE))
    began = next(event.frame for event in only(Decision, plain) if event.state == "speak")
    before = np.concatenate([sound_of(SAMPLE), quiet(5)])[: 1600 * (began + 6)]
    events = talk(engine, before, Frame(quiet(0.1), force_listen=True))
    assert only(Interrupted, events)[0].heard_samples == 2400 * 8
    assert 0 < len(text_of(events)) < len(text_of(plain))


@pytest.mark.parametrize("gain", [0.005, 8])
@pytest.mark.slow
def test_quiet_and_clipped_speech(engine, gain):
    assert "Paris" in text_of(talk(engine, (sound_of(SAMPLE) * gain).clip(-1, 1)))


def test_speech_that_stops_with_the_input_is_answered(engine):
    sound = sound_of(SAMPLE)
    events = talk(engine, sound[: np.flatnonzero(np.abs(sound) > 0.01)[-1]])
    assert "Paris" in text_of(events)
    assert only(Speech, events)[-1].final


def test_silence_and_noise_get_no_answer(engine):
    noise = np.random.default_rng(0).normal(0, 0.05, 48000).astype(np.float32)
    events = talk(engine, quiet(2), noise, quiet(2))
    assert not only((Heard, Speech), events)


@pytest.mark.slow
def test_pace_does_not_change_the_speech(engine):
    unpaced, paced = (talk(engine, sound_of(SAMPLE), interval_ms=ms) for ms in (0, 200))
    assert np.array_equal(speech_of(unpaced), speech_of(paced))


@pytest.mark.slow
def test_every_shared_form_of_the_question(engine, shared):
    files = [*(shared / "inputs/audio-forms").iterdir(), *(shared / "inputs/video-forms").iterdir()]
    replies = {file.name: text_of(talk(engine, sound_of(file))) for file in files}
    assert replies.pop("no-audio-track.mp4") == ""
    assert len(replies) > 10
    assert [name for name, reply in replies.items() if "Paris" not in reply] == []


@pytest.mark.slow
def test_it_runs_offline_once_cached(lite_models, tmp_path):
    command = [sys.executable, "-m", "omni_pipeline", "download", "--lite"]
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    assert subprocess.run(command, env=offline, capture_output=True).returncode == 0
    command = [sys.executable, "-m", "omni_pipeline.duplex"]
    empty = offline | {"HF_HUB_CACHE": str(tmp_path / "empty")}
    done = subprocess.run(command, env=empty, cwd=tmp_path, capture_output=True, text=True)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1
    assert all(words in line for words in ("openai/whisper-base", "download --lite", str(tmp_path / "empty")))


def test_a_device_for_a_stage_that_has_none_is_refused():
    with pytest.raises(OmniError, match="CPU only"):
        open_engine(Settings().changed({"stages.flow.device": "cuda"}))


@pytest.mark.slow
def test_the_encoder_matches_transformers(lite_models):
    import torch
    from transformers import WhisperFeatureExtractor, WhisperModel

    from omni_pipeline.lite.whisper import Transcriber
    from omni_pipeline.minicpm.mel import CLIP_SAMPLES, clip_mel, whisper_filters

    sound = sound_of(SAMPLE)
    features = WhisperFeatureExtractor()(sound, sampling_rate=16000, return_tensors="pt").input_features
    with torch.no_grad():
        want = WhisperModel.from_pretrained(lite_models["whisper"].parent).encoder(features).last_hidden_state[0]
    encoder = Transcriber(lite_models, torch.device("cpu")).encoder
    mel = clip_mel(whisper_filters(), np.pad(sound, (0, CLIP_SAMPLES - len(sound))))
    got = encoder.transform(encoder.convolve(torch.from_numpy(mel)))
    assert ((got - want).norm(dim=1) / want.norm(dim=1)).max() < 1e-3


@pytest.mark.slow
def test_the_vocoder_chunks_exactly(lite_models):
    from omni_pipeline.lite.espeak import phonemes
    from omni_pipeline.lite.piper import PiperFlow, PiperVocoder

    rng = np.random.default_rng(0)
    latent = PiperFlow(lite_models, 1, rng)(
        phonemes("A sentence of some length, so that it takes several chunks.", "en"), rng
    )
    vocoder = PiperVocoder(lite_models, 1)
    chunks = [samples for samples, _ in vocoder.chunks(latent, hurry=True)]
    assert len(chunks) > 2
    assert np.abs(np.concatenate(chunks) - vocoder(latent)).max() < 1e-4


@pytest.mark.slow
def test_minicpm_never_loads_espeak(tiny, question, tmp_path):
    words = ["duplex", "-m", str(tiny), "--input", str(question), "--stream-interval", "0", "-o", str(tmp_path)]
    code = f"from omni_pipeline.commands import main; main({words}); print(open('/proc/self/maps').read())"
    maps = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "libllama" in maps
    assert "libespeak" not in maps
