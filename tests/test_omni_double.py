"""The Python side of the omni backend, against a small library with the shim's interface."""

import ctypes.util
import logging
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from helpers import converse, quiet, speech_of, text_of
from omni_tree import write_tree

from omni_pipeline import Frame, OmniError, Settings, open_engine
from omni_pipeline.backends import open_backend
from omni_pipeline.backends.omni import build, library, token2wav
from omni_pipeline.backends.omni.report import report_build
from omni_pipeline.llm.decoder import Feed
from omni_pipeline.llm.seat import Seat
from omni_pipeline.llm.vocabulary import Vocabulary
from omni_pipeline.minicpm.bundle import Bundle
from omni_pipeline.minicpm.interfaces import AudioChunk, CodeWindow
from omni_pipeline.recipes.minicpm import Minicpm
from omni_pipeline.runtime.batch import alone
from omni_pipeline.runtime.placement import Placement

CPU = Placement()
TURN = (Frame(quiet(1), (np.zeros((30, 40, 3), np.uint8),)), quiet(4))


def ramp(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    return write_tree(tmp_path_factory.mktemp("tree"))


@pytest.fixture(scope="module")
def double_sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("double")
    shutil.copy(build.SHIM / "shim.h", folder)
    shutil.copy(Path(__file__).with_name("omni_double.cpp"), folder)
    return folder


@pytest.fixture
def settings(tree, tiny, double_sources, monkeypatch):
    monkeypatch.setattr(build, "SHIM", double_sources)
    monkeypatch.setattr(library, "claim_ggml", lambda _: None)  # the double has no ggml
    for name, size in {"_WIDTH": 64, "_BLOCKS": 2, "_HEADS": 1, "_ENCODER_LAYERS": 2}.items():
        monkeypatch.setattr(token2wav, name, size)
    return Settings(model=tiny, backend="omni", omni_root=tree, device="cpu", threads=1)


@pytest.fixture
def bundle(tiny):
    return Bundle(tiny)


@pytest.fixture
def backend(settings):
    return open_backend(settings, Minicpm.sources)


@pytest.fixture
def double(settings, bundle):
    double = ctypes.CDLL(build.find_build(settings).shim())
    double.double_journal.restype = ctypes.c_char_p
    double.journal = lambda: double.double_journal().decode().splitlines()
    double.journal()
    vocabulary, hello = Vocabulary(bundle.llm), bundle.llm.key("tokenizer.ggml.tokens").index("Hello")
    speak, stop, end = (vocabulary[f"<|{name}|>"] for name in ("speak", "chunk_eos", "turn_eos"))
    script = [speak, hello, stop, speak, hello, end, stop]
    double.double_script((ctypes.c_int * len(script))(*script), len(script))
    return double


def test_a_conversation_is_the_same_again_and_at_any_depth(settings, double):
    speech = []
    for depth in (1, 16):
        with open_engine(settings.changed({"stages.tts.queue": depth})) as engine:
            events = [converse(engine, *TURN) for _ in range(2)]
        assert [text_of(each) for each in events] == ["HelloHello"] * 2
        speech += map(speech_of, events)
    assert speech[0].shape == (960 * 53,)
    assert speech[0].std() > 0.1
    assert all(np.array_equal(speech[0], each) for each in speech)


def test_each_module_opens_and_closes_on_its_own_thread_with_its_settings(settings, double):
    changes = {"stages.flow.threads": 3, "context": 500, "gpu_layers": 7, "flash_attention": True}
    open_engine(settings.changed(changes | {"micro_batch": 16, "kv_cache": "q8_0"})).close()
    journal = double.journal()
    assert journal[:7] == [
        "vision open CPU x1",
        "audio open CPU x1",
        "decoder open CPU x1 context 500 batch 16 cache 8 layers 7 flash 1",
        "decoder open CPU x1 context 4096 batch 16 cache 1 layers -1 flash 1",
        "flow open CPU x3",
        "flow voice of 120 frames, 2 steps",
        "vocoder open CPU x1",
    ]
    assert sorted(journal[7:]) == sorted(f"{line.split()[0]} close" for line in journal if " open " in line)


def test_our_token2wav_mixes_in_by_stage(settings, double):
    with open_engine(
        settings.changed({"stages.flow.backend": "builtin", "stages.vocoder.backend": "builtin"})
    ) as engine:
        assert len(speech_of(converse(engine, *TURN))) == 960 * 53
    assert {line.split()[0] for line in double.journal()} == {"vision", "audio", "decoder"}


def test_a_device_goes_by_ggmls_name_and_a_missing_one_is_refused(backend, bundle, double):
    backend.vision(bundle, Placement("npu:3")).close()  # the only one that the process sees
    assert double.journal() == ["vision open CANN0 x1", "vision close"]
    with pytest.raises(OmniError, match=r"device cuda:1: .* has no CUDA1, only CANN0, CPU"):
        backend.llm(bundle.llm, Placement("cuda:1"))


def test_a_decoder_on_a_device_is_checked_as_the_builtin_one_is(settings, backend, bundle, monkeypatch):
    npu, arrived = Placement("npu:0"), "CANN0 model buffer size = 99.00 MiB"
    with pytest.raises(OmniError, match="aborts on a quantised cache"):
        open_backend(settings.changed({"kv_cache": "q8_0"}), Minicpm.sources).llm(bundle.llm, npu)
    with pytest.raises(OmniError, match=r"only 0\.0 of .* reached npu:0"):
        backend.llm(bundle.llm, npu)
    monkeypatch.setenv("DOUBLE_LOG", f"{arrived} graph splits = 15")
    with pytest.raises(OmniError, match="15 splits"):
        backend.llm(bundle.llm, npu)
    monkeypatch.setenv("DOUBLE_LOG", arrived)
    llm, _ = backend.llm(bundle.llm, npu)
    with pytest.raises(OmniError, match=r"NaN.*micro_batch=16"):
        alone(Seat(llm, 0).feed([np.full(512, np.nan, np.float32)], hidden=True))


def test_pixels_cross_interleaved(backend, bundle):
    vision, pixels = backend.vision(bundle, CPU), ramp(3, 14, 28)
    assert np.array_equal(vision.encode(pixels).ravel()[: pixels.size].reshape(14, 28, 3), pixels.transpose(1, 2, 0))
    with pytest.raises(OmniError, match="too narrow"):
        vision.encode(np.zeros((3, 14, 14 * 1025), np.float32))


def test_a_second_loses_its_context_frames_and_a_clip_leaves_the_stream_alone(backend, bundle):
    audio = backend.audio(bundle, CPU)
    assert audio.stream([AudioChunk(0, ramp(80, 102) + 5, lead=0)])[0][:, 0].tolist() == list(range(5, 105, 10))
    for frames, count in ((1, 0), (9, 1), (100, 10), (248, 24), (249, 25)):
        assert audio.clip(ramp(80, frames))[:, 0].tolist() == list(range(0, 10 * count, 10))
    second = audio.stream([AudioChunk(0, ramp(80, 104), lead=1)])[0]
    assert (second[:, 0].tolist(), second[0, 1]) == (list(range(2, 102, 10)), 5)
    with pytest.raises(OmniError, match="one seat"):
        audio.clear(1)
    audio.clear(0)
    assert audio.stream([AudioChunk(0, ramp(80, 104), lead=1)])[0][0, 1] == 0


def test_the_decoder(backend, bundle):
    llm, _ = backend.llm(bundle.llm, CPU)
    assert llm.tokenize("aé") == list("aé".encode())
    rows = list(np.repeat(ramp(4, 1), 512, axis=1)[::-1])
    llm.step([Feed(0, rows[:3])])
    llm.forget(0, 0, 2)
    (output,) = llm.step([Feed(0, rows[3:], hidden=True)])
    assert (output.hidden[0], llm.length(0)) == (512 * (1 + 0), 2)
    with pytest.raises(OmniError, match=r"^llama\.cpp-omni: cannot evict"):
        llm.forget(0, 1, 2)
    llm.close()
    with pytest.raises(OmniError, match="closed"):
        llm.step([Feed(0, [0])])


def test_a_short_window_is_filled_with_silence_and_starts_from_our_noise(backend, bundle):
    flow, noise = backend.flow(bundle, CPU), ramp(80, 10)
    mel = flow.run([CodeWindow(0, [1, 2, 3, 4, 5], noise, final=True)])[0]
    assert mel[0].tolist() == [4] * 2 + [5] * 2 + [4218] * 6
    assert np.array_equal(mel[1:], noise[1:])
    assert np.array_equal(flow.run([CodeWindow(0, [1] * 8, noise, final=False)])[0][1:], noise[1:] + 1)
    for restart in (lambda: flow.clear(0), lambda: flow.use(0, bundle["prompt_cache"])):
        restart()
        assert np.array_equal(flow.run([CodeWindow(0, [1] * 8, noise, final=False)])[0][1:], noise[1:])
    for codes in ([1] * 4, [1] * 29, [6561] * 5, [-1] * 5):
        with pytest.raises(OmniError, match="codes"):
            flow.run([CodeWindow(0, codes, noise, final=True)])


def test_the_vocoder_gets_the_tail_of_its_source(backend, bundle):
    wave, source = backend.vocoder(bundle, CPU).run(ramp(80, 2), np.zeros((960, 9), np.float32), ramp(3))
    assert np.allclose(wave, np.sin([2, 4]).repeat(480) / 2)
    assert source[:4].tolist() == [0, 1, 2, -1]


def test_other_sizes_of_token2wav_are_refused_before_they_can_abort(backend, bundle, monkeypatch):
    monkeypatch.setattr(token2wav, "_WIDTH", 512)
    for load in (backend.flow, backend.vocoder):
        with pytest.raises(OmniError, match="only at the official width of 512, not 64"):
            load(bundle, CPU)


def test_a_failure_to_load_names_the_file_in_one_line(backend, bundle):
    with pytest.raises(OmniError, match=r"audio-F16\.gguf: llama\.cpp-omni: cannot load it: thirteen threads$"):
        backend.audio(bundle, Placement(threads=13))


def test_python_runs_during_a_call(backend, bundle, double):
    audio = backend.audio(bundle, CPU)
    double.double_gate(1)
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(audio.clear, 0)
        while double.double_gate(-1) != 2:
            time.sleep(0.001)
        double.double_gate(0)
        assert call.exception() is None


def test_native_logs_go_to_the_debug_log(backend, bundle, caplog):
    with caplog.at_level(logging.DEBUG, "omni_pipeline"):
        backend.audio(bundle, CPU)
    assert "the double starts" in caplog.messages


def test_libraries_of_another_revision_are_refused(backend, bundle, monkeypatch):
    monkeypatch.setenv("DOUBLE_IS_OLD", "1")
    with pytest.raises(OmniError, match=r"built from another revision \(ggml 0\.9\.4\)"):
        backend.audio(bundle, CPU)


def test_a_cann_build_without_its_runtime(settings, bundle, tmp_path):
    libraries = shutil.copytree(settings.omni_root / "build/bin", tmp_path / "bin")
    shutil.copy(libraries / "libggml.so", libraries / "libggml-cann.so")
    settings = settings.changed({"omni_build": tmp_path})
    assert build.find_build(settings).device_kind == "npu"
    if ctypes.util.find_library("ascendcl"):
        pytest.skip("this host has CANN")
    with pytest.raises(OmniError, match=r"libascendcl.*source CANN's set_env\.sh"):
        open_backend(settings, Minicpm.sources).audio(bundle, CPU)


def test_the_report_comes_from_a_process_of_its_own(settings, monkeypatch):
    report = report_build(settings)
    assert (report["build type"], report["devices"]) == ("Release", "CANN0 (A card), CPU (A processor)")
    for variable, message in (("DOUBLE_IS_OLD", "another revision"), ("DOUBLE_ABORTS", "signal 6 .*: no driver")):
        monkeypatch.setenv(variable, "1")
        with pytest.raises(OmniError, match=message):
            report_build(settings)
