"""/v1/audio/speech and /v1/audio/transcriptions, through the official package."""

import base64
import io
import json
import shutil

import av
import numpy as np
import openai
import pytest
import soundfile
from helpers import quiet, transcribe
from openai_client import call, client_of, france, sound

from omni_pipeline.minicpm.bundle import Bundle
from omni_pipeline.minicpm.voice_file import voice_steps, voice_tensors, write_voice
from omni_pipeline.server.openai.scribe import _spans

TEXT = "The quick brown fox jumps over the lazy dog."


def speak(server, text="Hello there.", **request):
    with client_of(server) as client:
        return client.audio.speech.create(**{"model": "tts-1", "voice": "alloy", "input": text} | request)


def wav(*sounds):
    file = io.BytesIO()
    soundfile.write(file, np.concatenate(sounds), 16000, format="WAV")
    return "speech.wav", file.getvalue()


def write_down(server, file, **request):
    with client_of(server) as client:
        reply = client.audio.transcriptions.create(model="whisper-1", file=file, **request)
        return list(reply) if request.get("stream") else reply


@pytest.mark.slow
def test_speech_is_the_same_in_every_form(server):
    bare = speak(server, response_format="pcm").content
    assert np.abs(np.frombuffer(bare, "<i2")).max() > 0
    for kind, name in {openai.omit: "mp3", "wav": "wav", "flac": "flac", "opus": "ogg", "aac": "aac"}.items():
        reply = speak(server, response_format=kind)
        assert reply.response.headers["transfer-encoding"] == "chunked"
        with av.open(io.BytesIO(reply.content)) as file:
            seconds = sum(frame.samples / frame.rate for frame in file.decode(audio=0))
            assert (file.format.name, seconds) == (name, pytest.approx(len(bare) / 48000, abs=0.12))
    lines = speak(server, response_format="pcm", stream_format="sse").text.split("\n\n")[:-1]
    *deltas, done = [json.loads(line.removeprefix("data: ")) for line in lines]
    assert (b"".join(base64.b64decode(each["audio"]) for each in deltas), done["type"]) == (bare, "speech.audio.done")
    for speed in (0.25, 1.5):
        assert len(speak(server, response_format="pcm", speed=speed).content) == pytest.approx(len(bare) / speed, 0.1)


def test_a_voice_is_a_file_beside_the_model(server, tiny):
    voices = tiny.parent / "voices"
    voices.mkdir()
    try:
        shutil.copy(next(tiny.parent.rglob("prompt_cache.gguf")), voices / "marin.voice.gguf")
        (voices / "ash.voice.gguf").write_text("not a voice")
        with pytest.raises(openai.BadRequestError, match=r"ash\.voice\.gguf"):
            speak(server, voice="ash")
        assert speak(server, voice={"id": "marin"}).content
        with call(server) as c:
            assert [c.update(voice=name).audio.output.voice for name in ("marin", "../voices/marin", "echo")] == [
                *("marin", "default", "default")
            ]
    finally:
        shutil.rmtree(voices)


def test_a_realtime_response_is_spoken_in_the_sessions_voice(server, tiny):
    def heard(voice):
        with call(server) as c:
            c.update(audio={"output": {"voice": voice}})
            c.type("Hello")
            return sound(c.respond())

    bundle, voices = Bundle(tiny), tiny.parent / "voices"
    steps = voice_steps(bundle, bundle["prompt_cache"])
    own = voice_tensors(bundle, bundle["prompt_cache"], steps)
    voices.mkdir()
    try:
        write_voice(voices / "marin.voice.gguf", bundle, steps, own)
        write_voice(voices / "cedar.voice.gguf", bundle, steps, own._replace(spk_cb=-own.spk_cb))
        default, same, other = map(heard, ("alloy", "marin", "cedar"))
    finally:
        shutil.rmtree(voices)
    assert np.array_equal(same, default)
    assert not np.array_equal(other, default)


@pytest.mark.parametrize(
    ("request_", "code", "param"),
    [
        ({"input": ""}, "empty_string", "input"),
        ({"input": "x" * 4097}, "string_above_max_length", "input"),
        ({"input": "..."}, "invalid_value", "input"),
        ({"speed": 5}, "decimal_above_max_value", "speed"),
        ({"response_format": "ogg"}, "invalid_value", "response_format"),
    ],
)
def test_a_bad_request_for_speech(server, request_, code, param):
    with pytest.raises(openai.BadRequestError) as refusal:
        speak(server, **request_)
    assert (refusal.value.code, refusal.value.param) == (code, param)


def test_a_bad_request_for_a_transcript(server):
    bad = {
        "file": {"file": ("speech.wav", b"not sound")},
        "response_format": {"file": wav(quiet(1)), "response_format": "diarized_json"},
        "timestamp_granularities": {"file": wav(quiet(1)), "timestamp_granularities": ["segment", "word"]},
    }
    for param, request in bad.items():
        with pytest.raises(openai.BadRequestError) as refusal:
            write_down(server, **request)
        assert refusal.value.param == param
    error = server.http.post("/v1/audio/transcriptions", json={}).json()["error"]
    assert (error["code"], error["param"]) == ("missing_required_parameter", "file")
    assert write_down(server, wav(quiet(2))).text == ""


def test_long_speech_is_cut_where_it_is_quietest_and_none_is_lost():
    scores = np.ones(2000, np.float32)
    scores[[700, 1400]] = 0.6
    assert list(_spans(scores)) == [(0, 700), (700, 1400), (1400, 2009)]


@pytest.mark.slow
def test_lite_reads_aloud_and_whisper_writes_it_down(lite_server):
    mp3 = speak(lite_server, TEXT).content
    assert "brown fox jumps" in transcribe(*soundfile.read(io.BytesIO(mp3)))
    assert "brown fox jumps" in write_down(lite_server, ("speech.mp3", mp3), language="en-GB").text

    twice = wav(quiet(1), france(), quiet(3), france())
    whole = write_down(lite_server, twice, response_format="verbose_json")
    assert (whole.text, whole.language) == (" ".join(["What is the capital of France?"] * 2), "en")
    assert whole.segments[1].start - whole.segments[0].start == pytest.approx(len(france()) / 16000 + 3, abs=0.2)
    *deltas, done = write_down(lite_server, twice, stream=True)
    assert "".join(each.delta for each in deltas) == done.text == whole.text
    assert write_down(lite_server, twice, response_format="srt").startswith("1\n00:00:0")
    with pytest.raises(openai.BadRequestError) as refusal:
        write_down(lite_server, twice, language="english")
    assert refusal.value.param == "language"
