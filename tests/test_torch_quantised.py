"""`llm_quant` on the torch backend."""

import gc
from dataclasses import replace

import pytest
import torch
from helpers import REPLY, converse, quiet, text_of
from test_device_code import CPU
from test_torch_decoder import error
from torch._subclasses import FakeTensorMode

from omni_pipeline import OmniError, Settings, open_engine
from omni_pipeline.backends.torch import quantised
from omni_pipeline.backends.torch.decoder import Features, TorchDecoder
from omni_pipeline.backends.torch.quantised import GROUP, quantised_linear, round_to_int4, round_to_int8
from omni_pipeline.backends.torch.share import Share
from omni_pipeline.weights.gguf_file import GgufFile


def expanded(weight, quant):
    """The weight that the codes stand for, and each value's step."""
    if quant == "int8":
        codes, scales = round_to_int8(weight, torch.bfloat16)
        return codes * scales[:, None].float(), scales[:, None].float()
    codes, *table = round_to_int4(weight, torch.bfloat16)
    scales, zeros = (each.float().repeat_interleave(GROUP, dim=1) for each in table)
    return (codes.float() - 8) * scales + zeros, scales


@pytest.mark.parametrize("quant", ["int8", "int4"])
@pytest.mark.parametrize("rows", [1, 7])
def test_the_product_is_that_of_the_nearest_codes(monkeypatch, quant, rows):
    monkeypatch.setattr(quantised, "_MOST_ROWS", 128)
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(208, 96, generator=generator) * torch.rand(208, 1, generator=generator)
    weight[3], weight[4] = 0, 5
    x = torch.randn(2, rows, 96, generator=generator)
    nearest, steps = expanded(weight, quant)
    assert ((nearest - weight).abs() <= 0.6 * steps).all()
    got = quantised_linear(CPU, weight, quant)(x)
    assert got.dtype == torch.float32
    assert error(got.numpy(), (x @ nearest.T).numpy()) < 0.01


@pytest.mark.slow
@pytest.mark.parametrize("quant", ["int8", "int4"])
def test_cudas_operators_take_our_shapes_and_types(quant):
    """torch checks them on fake tensors, which compute nothing."""
    target = replace(CPU, device=torch.device("cuda"), dtype=torch.float16)
    with FakeTensorMode():
        got = quantised_linear(target, torch.empty(64, 96), quant)(torch.empty(2, 3, 96))
    assert (got.shape, got.dtype) == ((2, 3, 64), torch.float16)


def test_a_width_that_the_operators_would_misread_is_refused():
    with pytest.raises(OmniError, match="groups of 32"):
        quantised_linear(CPU, torch.ones(16, 40), "int8")


def held_bytes(tiny, features):
    """Of the tensors that a decoder keeps alive, less its cache."""

    def alive():
        gc.collect()
        tensors = [each for each in gc.get_objects() if type(each) is torch.Tensor and not each.is_mkldnn]
        return {each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in tensors}

    before = alive()
    decoder = TorchDecoder(GgufFile(tiny), replace(CPU, dtype=torch.bfloat16), 1, 8, 8, features)
    return sum(size for address, size in alive().items() if address not in before) - decoder._cache.layers.nbytes


@pytest.mark.slow
def test_only_the_codes_or_the_share_are_kept(tiny):
    whole = held_bytes(tiny, Features())
    assert 0.5 < held_bytes(tiny, Features("int8")) / whole < 0.52
    assert 0.3 < held_bytes(tiny, Features("int4")) / whole < 0.35
    assert 0.5 <= held_bytes(tiny, Features(share=Share(1, 2))) / whole < 0.52


@pytest.mark.slow
def test_minicpm_converses_on_int8(tiny):
    settings = Settings(model=tiny, backend="torch", llm_quant="int8", speech=False, vision=False, context=512)
    with open_engine(settings) as engine:
        assert text_of(converse(engine, quiet(7))) == REPLY
        assert engine.describe()["facts"]["llm size"].endswith("run as int8")
