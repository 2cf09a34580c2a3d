"""Where a library's default or limit is not what a caller would assume."""

import os
import subprocess
import sys

import av
import gguf
import llama_cpp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from omni_pipeline import OmniError, Recording, Settings
from omni_pipeline.backends.builtin import BuiltinBackend
from omni_pipeline.llm.decoder import Feed
from omni_pipeline.llm.vocabulary import Vocabulary
from omni_pipeline.runtime.placement import Placement
from omni_pipeline.weights.gguf_file import GgufFile

NAMES = ["<think>", "</think>", "<|im_end|>", "<|listen|>", "<unit>"]


@pytest.fixture(scope="module")
def model(tiny, tmp_path_factory):
    """As in the official file, the tags of thoughts are user-defined tokens and not control tokens."""
    file, path = GgufFile(tiny), tmp_path_factory.mktemp("tags") / "llm.gguf"
    kinds = file.key("tokenizer.ggml.token_type")
    changed = kinds.copy()
    changed[[Vocabulary(file)[name] for name in NAMES[:2]]] = gguf.TokenType.USER_DEFINED
    path.write_bytes(tiny.read_bytes().replace(kinds.tobytes(), changed.tobytes()))
    decoder, tokenizer = BuiltinBackend(Settings(context=64)).llm(GgufFile(path), Placement())
    assert len(tokenizer._tokenize(b"<think>", special=False)) == 1  # llama.cpp's own reading
    yield decoder, tokenizer
    decoder.close()


@given(st.lists(st.sampled_from([*NAMES, "<", "think>"]) | st.text(max_size=3)).map("".join))
def test_text_never_becomes_a_special_token(model, text):
    _, tokenizer = model
    tokens = tokenizer.tokenize(text)
    assert b"".join(map(tokenizer.piece, tokens)).decode() == text
    assert not set(map(tokenizer.name, tokens)) & set(NAMES)
    assert set(NAMES) <= set(tokenizer.control_names)


def test_a_model_that_cannot_shift_still_forgets_its_tail(model, monkeypatch):
    monkeypatch.setattr(llama_cpp, "llama_memory_can_shift", lambda _: False)
    monkeypatch.setattr(llama_cpp, "llama_memory_seq_add", lambda *_: pytest.fail("llama.cpp would abort"))
    decoder, _ = model
    decoder.step([Feed(0, range(8))])
    decoder.forget(0, 6, 2)
    with pytest.raises(OmniError, match="cannot slide"):
        decoder.forget(0, 2, 2)
    decoder.clear(0)


def test_onnxruntime_reports_to_nobody(tmp_path):
    script = """
import os, sys
class Watch:
    def find_spec(self, name, *_):
        if name == "onnxruntime":
            sys.exit(os.environ.get("ORT_DISABLE_TELEMETRY", "unset"))
sys.meta_path.insert(0, Watch())
import omni_pipeline.engine.engine, omni_pipeline.backends.builtin.onnx_ops
"""
    environment = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    assert subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True).stderr == b"1\n"


def test_sound_in_a_format_for_which_av_has_no_array(tmp_path):
    sound = np.sin(np.arange(16000, dtype=np.float32))[None] / 2
    with av.open(tmp_path / "wide.wav", "w") as container:
        stream, frame = (
            container.add_stream("pcm_s64le", 16000, layout="mono"),
            av.AudioFrame.from_ndarray(sound, "flt", "mono"),
        )
        frame.sample_rate = 16000
        container.mux([*stream.encode(frame), *stream.encode(None)])
    (frame,) = Recording(tmp_path / "wide.wav")
    np.testing.assert_allclose(frame.sound, sound[0], atol=1e-6)
