"""New voices on the tiny bundle. Two seeded linear models stand in for the makers' ONNX files."""

import re
import shutil

import numpy as np
import onnx
import pytest
import soundfile
import soxr
from helpers import REPLY, ROOT, loud, only, quiet, speech_of, text_of, write_wav

from omni_pipeline import Frame, Message, OmniError, Options, Settings, Speech, open_engine
from omni_pipeline.backends.builtin.flow import TorchFlow
from omni_pipeline.commands import main
from omni_pipeline.commands import voice as voice_command
from omni_pipeline.media.recording import read_voice
from omni_pipeline.minicpm import voice_file
from omni_pipeline.minicpm.bundle import Bundle
from omni_pipeline.voices import features, models, store
from omni_pipeline.weights.cache import cache_folder
from omni_pipeline.weights.gguf_file import GgufFile
from omni_pipeline.weights.hub import RemoteFile

CLIP = ROOT / "omni_pipeline/assets/question.wav"
TOKENIZER = """tokenizer (float[1, 128, T] feats, int32[1] feats_length) => (int64[1, N] indices) {
    pooled = AveragePool <kernel_shape = [4], strides = [4], ceil_mode = 1> (feats)
    scores = MatMul (weight, pooled)
    indices = ArgMax <axis = 1, keepdims = 0> (scores)
}"""
SPEAKER = """speaker (float[1, T, 80] input) => (float[1, 192] output) {
    projected = MatMul (input, weight)
    output = ReduceMax <axes = [1], keepdims = 0> (projected)
}"""


def noise(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def write_models(folder):
    for name, graph, shape in ((models.TOKENIZER, TOKENIZER, (6561, 128)), (models.SPEAKER, SPEAKER, (80, 192))):
        model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> {graph}')
        model.graph.initializer.append(onnx.numpy_helper.from_array(noise(*shape), "weight"))
        onnx.save(model, folder / name)
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_models(tmp_path_factory.mktemp("onnx"))


@pytest.fixture(scope="module")
def made(tiny, folder):
    def make(name, *words):
        assert main(["voice", str(CLIP), f"-m={tiny}", f"--voice-models={folder}", f"-o={folder / name}", *words]) == 0
        return folder / name

    return make("two.gguf"), make("three.gguf", "--ode-steps", "3")


@pytest.fixture(scope="module")
def engine(tiny, folder):
    with open_engine(Settings(model=tiny, device="cpu", vision=False, voice_models=folder)) as engine:
        yield engine


def speak(engine, voice=None):
    with engine.start(options=Options(voice=voice)) as conversation:
        conversation.play([Frame(quiet(7))], 0)
        events = list(conversation.events())
    assert text_of(events) == REPLY
    return speech_of(events).tobytes(), conversation.notices


@pytest.mark.slow
def test_the_features_are_those_of_another_library():
    from transformers import audio_utils as theirs

    clip = read_voice(CLIP) + loud(60)[: len(read_voice(CLIP))] / 100
    filters = theirs.mel_filter_bank(257, 80, 20, 8000, 16000, None, "kaldi", triangularize_in_mel_space=True)
    window, kaldi = (
        theirs.window_function(400, "povey", periodic=False),
        {"preemphasis": 0.97, "remove_dc_offset": True},
    )
    bank = theirs.spectrogram(
        clip, window, 400, 160, 512, 2, False, mel_filters=filters, log_mel="log", mel_floor=2**-23, **kaldi
    ).T
    np.testing.assert_allclose(features.speaker_features(clip), bank - bank.mean(0), atol=1e-3)

    filters = theirs.mel_filter_bank(201, 128, 0, 8000, 16000, "slaney", "slaney")
    mel = theirs.spectrogram(
        clip, theirs.window_function(400), 400, 160, power=2, mel_filters=filters, log_mel="log10"
    )[:, :-1]
    np.testing.assert_allclose(features.tokenizer_features(clip), np.maximum(mel, mel.max() - 8) / 4 + 1, atol=1e-3)

    filters, padded = theirs.mel_filter_bank(961, 80, 0, 8000, 24000, "slaney", "slaney"), np.pad(clip, 720, "reflect")
    mel = theirs.spectrogram(
        padded, theirs.window_function(1920), 1920, 480, center=False, mel_filters=filters, log_mel="log"
    )
    np.testing.assert_allclose(features.flow_mel(clip, mel.shape[1] + 1), np.c_[mel, mel[:, -1]], atol=1e-3)


def test_the_command_writes_the_official_layout(tiny, made):
    ours, official = GgufFile(made[0]), Bundle(tiny)["prompt_cache"]
    frames = 2 * -(-(len(read_voice(CLIP)) // 160) // 4)
    assert all(ours.meta[key] == value for key, value in official.meta.items() if key.startswith("mtmd."))
    assert {name: info.shape for name, info in ours.tensors.items()} == {
        name: tuple(frames if size == 120 else size for size in info.shape) for name, info in official.tensors.items()
    }


def test_a_voice_is_heard_in_its_own_conversation_and_as_the_engines(engine, tiny, made):
    (own, _), (chosen, notices), (after, _) = speak(engine), speak(engine, made[0]), speak(engine)
    assert (chosen != own, after == own, notices) == (True, True, [])
    for voice, same in zip(made, (True, False), strict=True):
        with open_engine(Settings(model=tiny, device="cpu", vision=False, voice=voice)) as other:
            assert (speak(other)[0] == chosen) == same


def test_verify_judges_the_flow_with_the_voice_that_is_named(cli, refused, tiny, made):
    words = ("verify", "-m", tiny, "--device", "cpu", "--set", "precision=float16", "--only", "flow")

    def error(*more):
        code, out, _ = cli(*words, *more)
        assert code == 0
        return re.findall(r"^flow +cpu +([0-9.]+)", out, re.M)[0]

    assert error("--voice", made[1]) != error()
    assert "absent.gguf" in refused(*words, "--voice", "absent.gguf")


@pytest.mark.slow
def test_a_clip_gives_the_commands_voice_and_is_made_once(engine, tiny, folder, tmp_path, cli, monkeypatch):
    soundfile.write(tmp_path / "clip.wav", loud(2), 16000, "FLOAT")
    assert cli("voice", tmp_path / "clip.wav", "-m", tiny, "--voice-models", folder, "-o", tmp_path / "v")[0] == 0
    heard, commanded = (np.frombuffer(speak(engine, voice)[0], np.float32) for voice in (loud(2), tmp_path / "v"))
    np.testing.assert_allclose(heard, commanded, atol=0.01)
    assert speak(engine, loud(3))[0] != heard.tobytes()
    monkeypatch.setattr(store, "make_voice", None)
    assert speak(engine, loud(2)) == (heard.tobytes(), [])
    monkeypatch.setattr(TorchFlow, "use", None)
    with engine.chat(options=Options(voice=loud(2))) as chat:
        chat.ask([Message("user", "Hello")])
        chat.end()
        assert only(Speech, list(chat.events()))


@pytest.mark.slow
def test_only_the_last_few_clips_stay_in_the_cache(engine):
    for step in range(6):
        engine.start(options=Options(voice=loud(1 + step / 10))).close()
    assert len(list(cache_folder().glob("*/*-voice-*.gguf"))) == 4


@pytest.mark.slow
def test_a_clip_that_is_not_used_is_noted(engine, tiny):
    own = speak(engine)[0]
    for clip, notice in ((loud(0.5), "takes 1 to 15 s"), (quiet(2), "silent")):
        heard, (said,) = speak(engine, clip)
        assert (heard == own, notice in said) == (True, True)
    assert speak(engine, loud(16)) == (speak(engine, loud(15))[0], ["only the voice's first 15 s are used"])
    with open_engine(Settings(model=tiny, device="cpu", vision=False)) as plain:
        heard, (said,) = speak(plain, loud(2))
    assert (heard == own, "campplus.onnx" in said) == (True, True)


def test_a_file_that_does_not_suit_is_refused(engine, tiny, made, tmp_path, monkeypatch):
    (tmp_path / "cut").write_bytes(made[0].read_bytes()[:-99])
    tensors = voice_file.Voice(*map(GgufFile(made[0]).floats, GgufFile(made[0]).tensors))
    for name, value in (("VERSION", 3), ("_flow_mark", lambda _: "other")):
        with monkeypatch.context() as patch:
            patch.setattr(voice_file, name, value)
            voice_file.write_voice(tmp_path / name, Bundle(tiny), 2, tensors)
    for path, problem in (
        (made[1], "made for 3 ODE steps"),
        (tmp_path / "cut", "truncated"),
        (tmp_path / "VERSION", "version 3 needs a newer"),
        (tmp_path / "_flow_mark", "other flow weights"),
        (tiny, "lacks the tensor"),
    ):
        with pytest.raises(OmniError, match=problem):
            engine.start(options=Options(voice=path))
    speak(engine, made[0])


def test_the_command_names_what_is_wrong_and_loses_nothing(tiny, folder, tmp_path, refused, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "kept").write_text("kept")
    swapped = shutil.copytree(folder, tmp_path / "swapped")
    shutil.copy(folder / models.SPEAKER, swapped / models.TOKENIZER)
    good = ("-m", tiny, "--voice-models", folder)
    assert "pass -m" in refused("voice", CLIP)
    assert "kept exists" in refused("voice", CLIP, *good, "-o", "kept")
    assert "folder is missing" in refused("voice", CLIP, *good, "-o", "no/such")
    assert "--ode-steps: ode_steps should be" in refused("voice", CLIP, *good, "--ode-steps", 0)
    assert "takes 1 to 15 s" in refused("voice", write_wav(tmp_path / "long.wav", loud(16)), *good)
    assert "lacks speech_tokenizer" in refused("voice", CLIP, "-m", tiny, "--voice-models", tmp_path)
    assert "not the expected model" in refused(
        "voice", CLIP, "-m", tiny, "--voice-models", swapped, "-okept", "--force"
    )
    assert sorted(path.name for path in tmp_path.iterdir()) == ["kept", "long.wav", "swapped"]
    assert (tmp_path / "kept").read_text() == "kept"


def test_of_two_commands_with_one_output_the_slower_is_refused(tiny, folder, tmp_path, refused, monkeypatch):
    words = ["voice", str(CLIP), f"-m={tiny}", f"--voice-models={folder}", f"-o={tmp_path / 'a.gguf'}"]

    def overtaken(partial, *_):
        partial.write_text("slower")
        monkeypatch.setattr(voice_command, "make_voice", lambda partial, *_: partial.write_text("quicker"))
        assert main(words) == 0

    monkeypatch.setattr(voice_command, "make_voice", overtaken)
    assert "a.gguf exists" in refused(*words)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["quicker"]


def test_the_models_are_fetched_once_if_no_folder_has_them(tiny, folder, tmp_path, cli, monkeypatch):
    fetched = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(models, "look_up", lambda source, repo, name, _: RemoteFile(repo, name, 1, ""))
    monkeypatch.setattr(
        models, "fetch", lambda remote, path: fetched.append((remote.name, shutil.copy(folder / path.name, path)))
    )
    soundfile.write("clip.flac", soxr.resample(loud(2), 16000, 44100), 44100)
    assert [cli("voice", "clip.flac", "-m", tiny, "--force")[0] for _ in range(2)] == [0, 0]
    assert [name for name, _ in fetched] == [f"assets/token2wav/{name}" for name in models.MODELS]
    assert (tmp_path / "clip.voice.gguf").exists()
