"""Reading aloud, through MiniCPM-o's real modules on the tiny bundle."""

import io
import sys

import numpy as np
import pytest
import soundfile
from helpers import loud, only, speech_of, transcribe
from hypothesis import given
from hypothesis import strategies as st
from test_chat import prompts  # noqa: F401
from test_voices import CLIP, noise, write_models

from omni_pipeline import Finished, Message, OmniError, Options, Settings, Speech, Text, open_engine
from omni_pipeline.backends.builtin.flow import TorchFlow
from omni_pipeline.llm.seat import Seat
from omni_pipeline.minicpm import reader, speaker
from omni_pipeline.minicpm.bundle import AUDIO_BOS, Bundle
from omni_pipeline.minicpm.token2wav import SILENCE_CODE, CodeBuffer
from omni_pipeline.weights.cache import cache_folder

CUE = "<|im_end|>\n<|im_start|>assistant\n<think>\n</think>\n<|tts_bos|>"
PASSAGE_SAMPLES = 40 * 960  # the seeded TTS draws 40 codes for any text


@pytest.fixture(scope="module")
def onnx_models(tmp_path_factory):
    return write_models(tmp_path_factory.mktemp("onnx"))


@pytest.fixture(scope="module")
def engine(tiny, onnx_models):
    settings = Settings(model=tiny, device="cpu", vision=False, context=1024, voice_models=onnx_models)
    with open_engine(settings) as engine:
        yield engine


def say(engine, text, language=None, **options):
    with engine.chat(options=Options(**options)) as chat:
        chat.say(text, language=language)
        chat.end()
        return list(chat.events())


def write_prompt_bundle(folder, codes=28):
    folder.mkdir(parents=True, exist_ok=True)
    noise(192).tofile(folder / "spk_f32.bin")
    np.arange(codes, dtype=np.int32).tofile(folder / "prompt_tokens_i32.bin")
    noise(2 * (codes - 3), 80).tofile(folder / "prompt_mel_btc_f32.bin")
    return folder


def test_the_prompts_are_the_harnesss(engine, prompts):  # noqa: F811
    say(engine, "Hello there", reference=loud(1.5))
    say(engine, "你好")
    system = "<|im_start|>system\nPlease imitate the reference voice<|audio_start|>[15]<|audio_end|><|im_end|>\n"
    assert prompts == [
        f"{system}<|im_start|>user\nRead the following text aloud. Hello there{CUE}",
        f"<|im_start|>user\n读出下列文本内容。你好{CUE}",
    ]


def test_one_condition_holds_the_text_and_the_flow_gets_the_codes_alone(engine, tiny, monkeypatch):
    fed, windows = [], []
    generate, run = Seat.generate, TorchFlow.run
    monkeypatch.setattr(Seat, "generate", lambda *args: (fed.append(args[1:3]), generate(*args))[1])
    monkeypatch.setattr(TorchFlow, "run", lambda *args: (windows.extend(args[1]), run(*args))[1])
    events = say(engine, "Go 2")
    rows, rules = fed[0]
    tokens = Bundle(tiny).llm.key("tokenizer.ggml.tokens")
    wanted = [*map(tokens.index, "GoĠ2"), 151692, AUDIO_BOS]
    added = np.array(rows) - Bundle(tiny)["tts"].rows("emb_text.weight", wanted)
    np.testing.assert_allclose(np.linalg.norm(added, axis=1), [1, 1, 1, 1, 0, 0], atol=1e-5)
    assert (rules.temperature, rules.top_p, rules.top_k, rules.least) == (0.8, 0.85, 25, 3)
    assert (rules.penalty, rules.window, speaker.MOST_PASSAGE_CODES) == (1.05, 16, 2000)
    assert [[code % 40 for code in window.codes] for window in windows] == [[*range(28)], [*range(25, 40)]]
    assert [event.text for event in only(Text, events)] == ["Go 2", ""]
    assert [event.final for event in only(Speech, events)] == [False, True]
    assert (type(events[-1]), events[-1].reason, events[-1].reply_tokens) == (Finished, "stop", 4)


def test_a_long_text_is_one_turn_of_several_passages(engine, monkeypatch):
    monkeypatch.setattr(reader, "PASSAGE_BYTES", 16)
    events = say(engine, "Hello there. Go ahead, friend.")
    assert [event.text for event in only(Text, events)] == ["Hello there. ", "Go ahead, ", "friend.", ""]
    assert len(speech_of(events)) == 3 * PASSAGE_SAMPLES
    assert sum(event.final for event in only(Speech, events)) == 1


@given(st.lists(st.sampled_from(["word", " ", ". ", "\n", "字" * 40, "。", ", ", "x" * 170, "😀"]), max_size=30))
def test_passages_lose_nothing(words):
    text = "".join(words).strip()
    parts = list(reader.passages(text))
    assert "".join(parts) == text
    assert all(0 < len(part.strip().encode()) <= reader.PASSAGE_BYTES for part in parts)


def test_a_text_for_which_no_code_is_drawn_still_ends():
    assert list(CodeBuffer(aloud=True).add([], ends_turn=True)) == [([SILENCE_CODE] * 3, True)]


def test_an_interruption_ends_the_reading_and_the_history_never_has_it(engine, prompts):  # noqa: F811
    with engine.chat() as chat:
        chat.say("Hello there. " * 300)
        events = chat.events()
        next(event for event in events if isinstance(event, Speech))
        chat.interrupt()
        assert next(event for event in events if isinstance(event, Finished)).reason == "interrupted"
        chat.change({"speech": False})
        chat.ask([Message("user", "Go")])
        chat.end()
        assert not only(Speech, list(events))
    assert "Hello" not in prompts[-1]


@pytest.mark.parametrize(
    ("text", "how", "cause"),
    [
        (" ...", {}, "nothing to say"),
        (b"Hello", {}, "nothing to say"),
        ("caf\udce9", {}, "U.DCE9"),
        ("Hello", {"language": "fr"}, "en or zh"),
        ("Hello", {"settings": {"speech": False}}, "turned off"),
    ],
)
def test_what_cannot_be_read_is_refused_at_once(engine, text, how, cause):
    with pytest.raises(OmniError, match=cause):
        say(engine, text, **how)


@pytest.mark.slow
def test_a_voice_in_memory_is_the_voice_of_the_file(engine, cli, tiny, onnx_models, tmp_path):
    assert cli("voice", CLIP, "-m", tiny, "--voice-models", onnx_models, "-o", tmp_path / "v.gguf")[0] == 0
    cached = set(cache_folder().rglob("*"))
    in_memory = speech_of(say(engine, "Hello", voice=engine.make_voice(CLIP)))
    assert set(cache_folder().rglob("*")) == cached
    np.testing.assert_allclose(in_memory, speech_of(say(engine, "Hello", voice=tmp_path / "v.gguf")), atol=1e-4)
    assert np.abs(in_memory - speech_of(say(engine, "Hello"))).max() > 1e-3


def test_a_prompt_bundle_sounds_all_but_its_last_three_codes(engine, tmp_path):
    voice = engine.make_voice(write_prompt_bundle(tmp_path, codes=28))
    assert voice.shape("prompt_cache.conformer_att_cache")[2] == 50
    assert len(speech_of(say(engine, "Hello", voice=voice))) == PASSAGE_SAMPLES


@pytest.mark.parametrize(
    ("name", "values", "cause"),
    [
        ("spk_f32.bin", None, "No such file"),
        ("spk_f32.bin", noise(191), "holds 191 values, and should hold 192"),
        ("prompt_tokens_i32.bin", np.full(28, 7000, np.int32), "codes below 6561"),
        ("prompt_mel_btc_f32.bin", np.full(4000, np.nan, np.float32), "NaN"),
    ],
)
def test_a_damaged_prompt_bundle_is_named(engine, tmp_path, name, values, cause):
    path = write_prompt_bundle(tmp_path) / name
    path.unlink()
    if values is not None:
        values.tofile(path)
    with pytest.raises(OmniError, match=f"{name}.*{cause}"):
        engine.make_voice(tmp_path)


@pytest.mark.slow
def test_the_command_reads_standard_input_in_a_cloned_voice(cli, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("\ufeffHello there\r\n".encode())))
    code, out, _ = cli("say", "-m", tiny, "--clone", write_prompt_bundle(tmp_path / "b"), "-o", tmp_path / "out.wav")
    samples, rate = soundfile.read(tmp_path / "out.wav")
    assert (code, len(samples), rate) == (0, PASSAGE_SAMPLES, 24000)
    assert "1.6 s of speech" in out


def test_the_command_refuses_before_it_loads(refused, tiny, tmp_path):
    (tmp_path / "gbk.txt").write_bytes("你好".encode("gbk"))
    assert "not text in UTF-8" in refused("say", "-m", tiny, "-f", tmp_path / "gbk.txt")
    assert "pass --force" in refused("say", "Hello", "-m", tiny, "-o", tmp_path / "gbk.txt")
    assert "--clone needs MiniCPM-o" in refused("say", "Hello", "--clone", CLIP)


@pytest.mark.slow
def test_lite_says_the_very_words(lite_models):
    with open_engine(Settings(device="cpu", vision=False)) as engine:
        events = say(engine, "What is the capital of France? Please do not answer that.")
        with pytest.raises(OmniError, match="chinese"):
            say(engine, "你好")
    heard = transcribe(speech_of(events), 24000).lower()
    assert "capital of france" in heard and "not answer that" in heard and "paris" not in heard
