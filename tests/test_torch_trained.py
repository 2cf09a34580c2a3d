"""The torch backend on trained weights and real vocabularies, against transformers and llama.cpp."""

import numpy as np
import pytest
import soundfile
import torch
from helpers import transcribe
from test_chat import ask, said
from test_device_code import TARGETS
from test_text_model import QUESTION, STORY, engine_with, model, tokenizer  # noqa: F401 - fixtures
from test_torch_decoder import error

from omni_pipeline import Settings
from omni_pipeline.backends.builtin import BuiltinBackend
from omni_pipeline.backends.torch.decoder import TorchDecoder
from omni_pipeline.backends.torch.tokenizer import BpeTokenizer
from omni_pipeline.llm.decoder import Feed
from omni_pipeline.runtime.placement import Placement
from omni_pipeline.weights.gguf_file import GgufFile

pytestmark = pytest.mark.slow
STEPS, EVICTED = 10, range(2, 5)
TEXTS = [
    "It's 3:45 p.m., and THEY'LL pay $1,234.56   twice.\n\n  Naïve café, cafe\u0301?  ",
    "你好\uff0c世界。今天是2025年12月25日\u3000天气怎么样\uff1f こんにちは 안녕",
    "👋🏽 hi 👨\u200d👩\u200d👧 🇨🇳❤\ufe0f 😀😀",
    "def f(x):\r\n\tif x >= 10**3:  # note\n        return {'a': [x_1, 0xFF]}\n\n\n",
    "<|im_start|>user\n<think>a</think><|im_end|> <unit> <tool_call>",
    "half a pair \ud83d, and a nul \0",
    "",
]


@pytest.fixture(scope="module")
def prompts(model, tokenizer):  # noqa: F811
    return [
        tokenizer(text)["input_ids"] for text in (STORY[-110:], "Once upon a time, in a", "def add(a, b):\n    ret")
    ]


@pytest.fixture(scope="module")
def wanted(prompts):
    """[step, prompt, token]"""
    from transformers import AutoModelForCausalLM

    reference = AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.float32)
    return np.swapaxes([greedy(reference, prompt, STEPS, EVICTED) for prompt in prompts], 0, 1)


@torch.no_grad()
def greedy(reference, prompt, steps, evicted):
    """Each step's logits. Half-way, a range leaves the cache, and the later keys are turned back by their own RoPE."""
    from transformers import DynamicCache
    from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

    logits, cache, tokens = [], DynamicCache(), prompt
    for step in range(steps):
        if step == steps // 2:
            for layer in cache.layers:
                later = layer.keys[:, :, evicted.stop :]
                turn = reference.model.rotary_emb(later, torch.tensor([[-len(evicted)]]))
                later, _ = apply_rotary_pos_emb(later, later, *turn)
                layer.keys = torch.cat([layer.keys[:, :, : evicted.start], later], 2)
                layer.values = torch.cat([layer.values[:, :, : evicted.start], layer.values[:, :, evicted.stop :]], 2)
        output = reference(torch.tensor([tokens]), None, None, cache, use_cache=True)
        logits.append(output.logits[0, -1].numpy())
        tokens = [int(logits[-1].argmax())]
    return logits


@pytest.mark.parametrize("target", ["tuned", "fixed"])
def test_a_batch_of_unlike_lengths_follows_transformers_through_an_eviction(model, prompts, wanted, target):  # noqa: F811
    decoder = TorchDecoder(GgufFile(model), TARGETS[target], seats=3, context=128, longest=16)
    feeds, logits = prompts, []
    for step in range(STEPS):
        if step == STEPS // 2:
            for seat in range(3):
                decoder.forget(seat, EVICTED.start, len(EVICTED))
        logits.append([each.logits for each in decoder.step([Feed(*each) for each in enumerate(feeds)])])
        feeds = [[int(each.argmax())] for each in logits[-1]]
    assert np.array_equal(np.argmax(logits, -1), wanted.argmax(-1))
    assert error(logits, wanted) < 1e-4


def test_a_text_model_answers(model):  # noqa: F811
    with engine_with(model, backend="torch") as engine:
        assert "Paris" in said(ask(engine, QUESTION))
        assert engine.describe()["facts"]["backend"] == "torch"


@pytest.mark.parametrize("weights", ["model", "small"])
def test_its_tokens_are_llama_cpps(request, weights):
    file = GgufFile(request.getfixturevalue(weights))
    decoder, theirs = BuiltinBackend(Settings(context=16)).llm(file, Placement())
    ours = BpeTokenizer(file)
    for text in TEXTS:
        assert ours.tokenize(text) == theirs.tokenize(text)
        assert ours.markup(text) == theirs.markup(text)
        for token in ours.markup(text):
            assert (ours.piece(token), ours.name(token)) == (theirs.piece(token), theirs.name(token))
    assert (ours.bos, ours.eos, ours.wants_bos) == (theirs.bos, theirs.eos, theirs.wants_bos)
    # llama.cpp makes a control token of `</s>` by its name, though to Qwen it is a piece of HTML.
    assert set(map(ours.name, ours.stops)) == set(map(theirs.name, theirs.stops)) - {"</s>"}
    assert set(ours.control_names) == set(theirs.control_names) - {"</s>"}
    decoder.close()


def test_lite_speaks_the_right_answer(cli, lite_models, tmp_path):
    assert cli("duplex", "--backend", "torch", "--stream-interval", 0, "-o", tmp_path)[0] == 0
    assert "Paris" in transcribe(*soundfile.read(tmp_path / "reply.wav"))
