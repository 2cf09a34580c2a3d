"""Matrix products on a CPU: scripts/llama/products.cpp inside ggml, and the packed weights of the torch modules."""

import ctypes
import os
from ctypes import c_bool, c_int, c_int64, c_size_t, c_void_p

import gguf
import llama_cpp
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Kind

from omni_pipeline.backends.builtin import x86_products
from omni_pipeline.backends.builtin.layers import Linear, Target

LIBRARY = llama_cpp.llama_cpp._lib


class InitParams(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("buffer", c_void_p), ("no_alloc", c_bool))


def ggml(name, result, *kinds):
    return ctypes.CFUNCTYPE(result, *kinds)((f"ggml_{name}", LIBRARY))


def ggml_product(stored, kind, x, threads):
    context = ggml("init", c_void_p, InitParams)(InitParams(1 << 24, None, False))
    data = ggml("get_data", c_void_p, c_void_p)

    def tensor(values, kind):
        made = ggml("new_tensor_2d", c_void_p, c_void_p, c_int, c_int64, c_int64)(
            context, kind, x.shape[1], len(values)
        )
        ctypes.memmove(data(made), values.ctypes.data, values.nbytes)
        return made

    product = ggml("mul_mat", c_void_p, *[c_void_p] * 3)(context, tensor(stored, kind), tensor(x, Kind.F32))
    graph = ggml("new_graph", c_void_p, c_void_p)(context)
    ggml("build_forward_expand", None, c_void_p, c_void_p)(graph, product)
    y = np.full((len(x), len(stored)), np.nan, np.float32)
    ctypes.memmove(data(product), y.ctypes.data, y.nbytes)
    assert ggml("graph_compute_with_ctx", c_int, c_void_p, c_void_p, c_int)(context, graph, threads) == 0
    ctypes.memmove(y.ctypes.data, data(product), y.nbytes)
    ggml("free", None, c_void_p)(context)
    return y


def test_set_up_has_put_our_products_in_front_of_ggmls():
    """If this skips, the next test has tried ggml's own kernels alone."""
    if not LIBRARY.ggml_cpu_has_avx2():
        pytest.skip("our products need AVX2")
    if not os.environ.get("CI") and not hasattr(LIBRARY, "ggml_own_sgemm"):
        pytest.skip("this llama.cpp was built without our products")
    assert hasattr(LIBRARY, "omni_has_products")


@pytest.mark.parametrize(
    ("kind", "depth"), [(Kind.F16, 16), (Kind.F16, 100), (Kind.F16, 784), (Kind.Q8_0, 32), (Kind.Q8_0, 800)]
)
@pytest.mark.parametrize("outputs", [3, 8, 9, 22, 40])
def test_ggml_multiplies_rightly_whatever_is_left_over_by_tiles_and_threads(kind, depth, outputs):
    """Small whole numbers, so that no order of summing rounds. A Q8_0 block with 127 in it is exact too."""
    rng = np.random.default_rng(0)

    def numbers(rows):
        values = rng.integers(-9, 10, (rows, depth)).astype(np.float32)
        if kind == Kind.Q8_0:
            values[:, ::32] = rng.choice([-127, 127], (rows, depth // 32))
            values *= rng.choice([1, 2], (rows, depth // 32)).repeat(32, axis=1)
        return values

    weights = numbers(outputs)
    for rows in (1, 2, 3, 4, 5, 6, 7, 11, 12, 14, 80):
        x = numbers(rows)
        for threads in (1, 2, 3):
            assert np.array_equal(ggml_product(gguf.quantize(weights, kind), kind, x, threads), x @ weights.T)


@pytest.mark.parametrize("spoiler", [0.5, 2.0**-24, 1 + 2.0**-20, 1e5, 1e-9, float("inf"), float("nan")])
def test_packing_changes_no_weight(spoiler):
    weight = torch.randn(300, 40, generator=torch.Generator().manual_seed(0)).half().float()
    weight[-1, -1] = spoiler
    product = Linear(Target(torch.device("cpu")), weight.clone())
    torch.testing.assert_close(product(torch.eye(40)[-1:])[0], weight[:, -1], rtol=0, atol=0, equal_nan=True)


@pytest.mark.skipif(not (LIBRARY.ggml_cpu_has_avx2() and x86_products.IS_AVAILABLE), reason="FBGEMM needs AVX2")
def test_weights_that_fit_float16_stay_in_it():
    product = Linear(Target(torch.device("cpu")), torch.full((8, 8), 0.5))
    with torch.profiler.profile() as profile:
        product(torch.ones(1, 8))
    assert "quantized::linear_dynamic_fp16" in {event.name for event in profile.events()}
