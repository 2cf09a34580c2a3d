"""Text models from a Hugging Face folder, against transformers on seeded weights and on SmolLM2."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import tokenizers
import torch
from helpers import unavailable
from safetensors.torch import load_file, save_file
from test_chat import ask, said
from test_device_code import TARGETS
from test_text_model import QUESTION, engine_with
from test_torch_decoder import error
from test_torch_trained import TEXTS

from omni_pipeline import OmniError, Settings
from omni_pipeline.backends.torch import sparse_config
from omni_pipeline.backends.torch.decoder import TorchDecoder
from omni_pipeline.backends.torch.hf_tokenizer import HfTokenizer
from omni_pipeline.llm.decoder import Feed
from omni_pipeline.recipes import find_model
from omni_pipeline.recipes.memory import seat_bytes, weight_bytes
from omni_pipeline.weights.hf_config import SparseConfig
from omni_pipeline.weights.hf_folder import HfFolder
from omni_pipeline.weights.hub import reaching

pytestmark = pytest.mark.slow
SIZES = {"vocab_size": 100, "hidden_size": 96, "intermediate_size": 160, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 6, "num_key_value_heads": 2, "max_position_embeddings": 256}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 64, "rope_theta": 5000.0}
LONGROPE = {"rope_type": "longrope", "original_max_position_embeddings": 32}
LONGROPE |= {"short_factor": np.linspace(1, 2, 8).tolist(), "long_factor": np.linspace(1.5, 9, 8).tolist()}
TOKENS = list(range(3, 43))


def seeded(kind, folder, dtype=torch.bfloat16, **config):
    """The reference, in float32, after it has been saved in shards."""
    import transformers

    torch.manual_seed(0)
    model = getattr(transformers, f"{kind}ForCausalLM")(getattr(transformers, f"{kind}Config")(**SIZES | config))
    for name, values in model.named_parameters():
        values.data = torch.normal(float("norm" in name), 0.15, values.shape).to(dtype)
    model.save_pretrained(folder, max_shard_size="200KB")
    for values in model.parameters():
        values.data = values.data.float()
    return model.eval()


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def seeded_minicpm(folder, layers=2):
    """transformers has no MiniCPM4, but its Granite has the same three scalings under other names."""
    scalings = {"embedding_multiplier": 12, "residual_multiplier": 1.4 / math.sqrt(layers), "logits_scaling": 96 / 6}
    rope = LONGROPE | {"rope_theta": 10000.0}
    model = seeded(
        "Granite", folder, num_hidden_layers=layers, attention_multiplier=0.25, rope_parameters=rope, **scalings
    )
    own = {"scale_emb": 12, "scale_depth": 1.4, "dim_model_base": 6, "rope_scaling": LONGROPE, "rope_theta": 10000.0}
    config = SIZES | own | {"architectures": ["MiniCPMForCausalLM"], "num_hidden_layers": layers}
    (folder / "config.json").write_text(json.dumps(config))
    return model


@torch.no_grad()
def difference(folder, reference, tokens=TOKENS, target="tuned"):
    decoder = TorchDecoder(HfFolder(folder), TARGETS[target], 1, len(tokens), longest=16)
    got = [decoder.step([Feed(0, part)])[0].logits for part in (tokens[:-2], tokens[-2:-1], tokens[-1:])]
    return error(got, reference(torch.tensor([tokens])).logits[0, -3:].numpy())


@pytest.mark.parametrize("target", ["tuned", "fixed"])
@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("Llama", {"tie_word_embeddings": True, "dtype": torch.float16}),
        ("Llama", {"rope_parameters": LLAMA3}),
        ("Qwen3", {"head_dim": 32}),
    ],
)
def test_an_architecture_agrees_with_transformers(tmp_path, kind, config, target):
    reference = seeded(kind, tmp_path, **config)
    assert difference(tmp_path, reference, target=target) < 1e-4


@pytest.mark.parametrize("length", [32, 40], ids=["short factors", "long factors"])
def test_minicpm_agrees_with_transformers(tmp_path, length):
    reference = seeded_minicpm(tmp_path)
    assert difference(tmp_path, reference, TOKENS[:length]) < 1e-4


def test_an_eviction_keeps_longropes_amplitude(tmp_path):
    seeded_minicpm(tmp_path, layers=1)  # whose keys do not depend on the evicted tokens
    decoder = TorchDecoder(HfFolder(tmp_path), TARGETS["tuned"], 2, 64, longest=16)
    decoder.step([Feed(0, TOKENS), Feed(1, TOKENS[:4] + TOKENS[13:])])
    decoder.forget(0, 4, 9)
    evicted, fresh = decoder.step([Feed(0, [7]), Feed(1, [7])])
    assert error(evicted.logits, fresh.logits) < 1e-5


def store_as_fp8(folder, height, width):
    for shard in folder.glob("*.safetensors"):
        tensors = load_file(shard)
        for name in [name for name in tensors if "_proj." in name]:
            weight = tensors[name].float()
            scales = (1 + 3 * torch.rand(-(-len(weight) // height), -(-weight.shape[1] // width))) / 500
            spread = torch.kron(scales, torch.ones(height, width))[: len(weight), : weight.shape[1]]
            tensors |= {name: (weight / spread).to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}
        save_file(tensors, shard, {"format": "pt"})
    index = folder / "model.safetensors.index.json"
    places = {name: shard.name for shard in folder.glob("*.safetensors") for name in load_file(shard)}
    index.write_text(json.dumps({"metadata": {}, "weight_map": places}))
    edit_config(folder, quantization_config={"quant_method": "fp8", "weight_block_size": [height, width]})


def test_block_fp8_agrees_with_transformers(tmp_path):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    reference = seeded("Qwen3", tmp_path, head_dim=32)
    store_as_fp8(tmp_path, 16, 32)
    stored = {name: each for shard in tmp_path.glob("*.safetensors") for name, each in load_file(shard).items()}
    for name, values in reference.named_parameters():
        if "_proj." in name:
            pair = {"weight": stored[name], "weight_scale_inv": stored[f"{name}_scale_inv"]}
            values.data = Fp8Dequantize(None).convert(pair)["weight"]
    assert difference(tmp_path, reference) < 1e-4


def test_fp8_blocks_may_overhang_a_matrix(tmp_path):
    reference = seeded("Qwen3", tmp_path, head_dim=32)
    store_as_fp8(tmp_path, 128, 64)
    wanted = reference.model.layers[1].mlp.down_proj.weight.detach()[50:]
    assert error(HfFolder(tmp_path).read("blk.1.ffn_down.weight", 50, 96).numpy(), wanted.numpy()) < 0.04


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    seeded("Llama", folder)
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    return folder


@pytest.fixture
def folder(llama, tmp_path):
    return shutil.copytree(llama, tmp_path / "模型 copy")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"architectures": ["MistralForCausalLM"]}, "the architecture MistralForCausalLM is not supported"),
        ({"architectures": ["MiniCPMO"]}, "GGUF release"),
        ({"architectures": None}, "names no architectures"),
        ({"hidden_size": None}, "it lacks hidden_size"),
        ({"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ({"rope_scaling": {"type": "yarn", "factor": 4}}, "is 'yarn'"),
        ({"rope_scaling": LONGROPE | {"long_factor": [1]}}, "8 values"),
        ({"quantization_config": {"quant_method": "awq"}}, "quant_method is 'awq'"),
        ({"sparse_config": {"use_nope": True}}, "sparse_config.use_nope is True"),
        ({"num_hidden_layers": 1}, "the tensor model.layers.1."),
        ({"num_hidden_layers": 3}, "lacks the tensor blk.2."),
    ],
)
def test_a_config_that_we_cannot_follow_is_refused_by_name(folder, changes, cause):
    edit_config(folder, **changes)
    with pytest.raises(OmniError, match=cause):
        find_model(Settings(model=folder)).recipe()


@pytest.mark.parametrize(
    ("pattern", "damage", "cause"),
    [
        ("config.json", lambda data: data[:-9], "config.json: not valid JSON"),
        ("config.json", None, "config.json: No such file"),
        ("model-00002*", lambda data: data[:-9], "00002.* truncated or damaged"),
        ("model-00002*", lambda _: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("model-00002*", None, "00002.* No such file"),
        ("model*", None, "no model.safetensors"),
        ("chat_template.jinja", None, "no chat template"),
        ("nothing", None, "tokenizer.json: No such file"),
    ],
)
def test_a_damaged_folder_is_named(folder, pattern, damage, cause):
    for path in list(folder.glob(pattern)):
        if damage:
            path.write_bytes(damage(path.read_bytes()))
        else:
            path.unlink()
    with pytest.raises(OmniError, match=cause):
        engine_with(folder)


def test_of_several_templates_the_default_is_taken(folder):
    (folder / "chat_template.jinja").unlink()
    templates = ["unnamed", {"name": "tool_use", "template": "with tools"}, {"name": "default", "template": "plain"}]
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": templates}))
    assert HfFolder(folder).meta["tokenizer.chat_template"] == "plain"


def test_a_folder_chooses_the_backend_and_sparse_attention_unless_the_user_does(folder):
    edit_config(folder, sparse_config={"topk": 32})
    config = folder / "config.json"
    config.write_text(config.read_text(), "utf-16")  # as PowerShell saves it
    model = find_model(Settings(model=config, context=10, precision="float16"))
    assert (model.settings.backend, sparse_config(model.file, model.settings)) == ("torch", SparseConfig(topk=32))
    assert sparse_config(model.file, Settings(sparse_attention=False)) is None
    assert seat_bytes(model)["cpu"] == 2 * 10 * 2 * 32 * 2
    assert weight_bytes(model)["cpu"] == 2 * 96 * (100 + 2 * (2 * 96 + 2 * 32 + 3 * 160))
    with pytest.raises(OmniError, match="runs on --backend torch and not on builtin"):
        find_model(Settings(model=folder, backend="builtin")).check()


def test_sentencepiece_tokens_spell_their_text(folder):
    """MiniCPM's and Llama 2's kind of tokenizer."""
    spellings = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), "\u2581", "h", "i", "\u2581h", "\u2581hi"]
    merges = [("\u2581", "h"), ("\u2581h", "i")]
    made = tokenizers.Tokenizer(
        tokenizers.models.BPE({s: n for n, s in enumerate(spellings)}, merges, byte_fallback=True)
    )
    made.normalizer = tokenizers.normalizers.Replace(" ", "\u2581")
    made.add_special_tokens(["<|im_end|>"])
    made.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": {"content": "<|im_end|>"}}))
    ours, text = HfTokenizer(HfFolder(folder)), "hi hi 你好\n<|im_end|>"
    assert b"".join(map(ours.piece, ours.tokenize(text))).decode() == text
    assert ours.markup(" hi<|im_end|>") == [261, ours.eos]
    assert (ours.stops, ours.name(ours.eos), ours.piece(999)) == ({2, 262}, "<|im_end|>", b"")


@pytest.fixture(scope="module")
def smollm():
    from huggingface_hub import hf_hub_download

    repo = "HuggingFaceTB/SmolLM2-135M-Instruct"
    names = ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json")
    try:
        with reaching(repo, "the files", "check the network"):
            (found,) = {Path(hf_hub_download(repo, name)).parent for name in names}
    except OmniError as fault:
        unavailable(f"needs SmolLM2: {fault}")
    return found


@pytest.mark.parametrize("settings", [{}, {"llm_quant": "int4"}, {"llm_quant": "int8", "tensor_parallel": 2}], ids=str)
def test_smollms_folder_answers(smollm, settings):
    with engine_with(smollm, **settings) as engine:
        events = ask(engine, QUESTION, max_tokens=40)
    assert "Paris" in said(events)
    assert settings or events[-1].reason == "stop"


def test_smollms_tokens_are_those_of_transformers(smollm):
    from transformers import AutoTokenizer

    ours, theirs = HfTokenizer(HfFolder(smollm)), AutoTokenizer.from_pretrained(smollm)
    for text in TEXTS[:5]:
        assert ours.markup(text) == theirs.encode(text)
        assert b"".join(map(ours.piece, ours.tokenize(text))).decode() == text
    assert ours.markup(TEXTS[5])


def test_doctor_reads_a_folder(smollm, cli):
    assert "(BF16) is whole, and is a text-only model" in cli("doctor", "-m", smollm, "--device", "cpu")[1]


@pytest.mark.parametrize("changes", [{"architectures": ["MistralForCausalLM"]}, {"num_key_value_heads": 5}], ids=str)
def test_doctor_does_not_offer_minicpms_download_for_a_text_model(folder, cli, changes):
    edit_config(folder, **changes)
    code, out, _ = cli("doctor", "-m", folder, "--device", "cpu")
    assert code == 1
    assert "mend: docs/models.md lists" in out
