"""Device set-up, as far as a CPU shows it. test_cann.py runs the decoders on a double of the runtime."""

import os
import shutil
import sys
import threading
import warnings
from importlib.machinery import ModuleSpec
from types import SimpleNamespace
from unittest.mock import MagicMock, call

import gguf
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from omni_pipeline import OmniError, Settings, open_engine
from omni_pipeline.backends.builtin import layers, token_encoder
from omni_pipeline.backends.placing import place
from omni_pipeline.conformance.probes import PROBES
from omni_pipeline.conformance.trials import trial
from omni_pipeline.devices import peaks
from omni_pipeline.devices.ascend import process
from omni_pipeline.devices.ascend.fallback import refuse_cpu_fallback
from omni_pipeline.devices.cards import Card, find_card
from omni_pipeline.devices.choice import resolve_device
from omni_pipeline.devices.ggml import check_loadable, check_splits
from omni_pipeline.minicpm.speech_stages import FlowModule
from omni_pipeline.recipes import find_model
from omni_pipeline.runtime.placement import Placement
from omni_pipeline.weights.gguf_file import GgufFile, TensorInfo

pytest_plugins = ["fake_tools"]

VISIBLE = "ASCEND_RT_VISIBLE_DEVICES"
FALLBACK = b"[W] Warning: CAUTION: The operator 'aten::mish' is not supported and will fall back to run on the CPU.\n"


@pytest.fixture
def npu(monkeypatch):
    """torch.npu on a host with four NPUs, in a process that has claimed none."""
    mock = MagicMock()
    mock.device_count.side_effect = lambda: int(int(os.environ[VISIBLE]) < 4)
    monkeypatch.setattr(torch, "npu", mock, raising=False)
    monkeypatch.setitem(sys.modules, "torch_npu", MagicMock(__spec__=ModuleSpec("torch_npu", None)))
    monkeypatch.setattr(process, "_claim", None)
    for name in (VISIBLE, "TORCH_NPU_FALLBACK_CPU_DISABLE", *process.MUST_BE_OFF):
        monkeypatch.setenv(name, "")  # so that it is restored
        monkeypatch.delenv(name)
    with warnings.catch_warnings():
        yield mock


def test_npu_on_a_machine_without_one_gives_one_line_that_says_what_is_missing(refused, tiny, tmp_path):
    if shutil.which("npu-smi"):
        pytest.skip("needs a machine without an NPU")
    line = refused("duplex", "-m", tiny, "--device", "npu", "-o", tmp_path)
    assert all(word in line for word in ("device npu", "npu-smi", "CANN", "torch-npu is not installed"))
    assert VISIBLE not in os.environ


def test_the_process_sees_one_npu(npu):
    os.environ[VISIBLE] = "1,3"
    assert [resolve_device(name) for name in ("npu:1", "gpu:1", "npu:1")] == ["npu:1"] * 3
    assert [os.environ[name] for name in (VISIBLE, "GGML_CANN_WEIGHT_NZ", "GGML_CANN_ACL_GRAPH")] == ["3", "off", "off"]
    assert npu.mock_calls == [
        call.device_count(),
        call.init(),
        call.set_device(0),
        call.set_compile_mode(jit_compile=False),
    ]
    assert npu.config.allow_internal_format is False
    with pytest.raises(OmniError, match="already uses npu:1"):
        resolve_device("npu:0")


def test_allow_hf32_is_left_alone(npu):
    """Setting it starts CANN's Python compiler, which fails under numpy 2."""
    npu.conv, npu.matmul = SimpleNamespace(), SimpleNamespace()
    assert resolve_device("npu") == "npu:0"
    assert vars(npu.conv) == vars(npu.matmul) == {}


@pytest.mark.parametrize(
    ("device", "variables", "cause"),
    [
        ("npu:6", {}, "sees no NPU 6 .logical numbers count from 0"),
        ("npu:2", {VISIBLE: "0,1"}, "shows 2 NPU"),
        ("npu", {VISIBLE: "0, 1"}, "no spaces"),
        ("auto", {"GGML_CANN_WEIGHT_NZ": "ON"}, "GGML_CANN_WEIGHT_NZ is on"),
        ("npu", {"GGML_CANN_ACL_GRAPH": "1"}, "GGML_CANN_ACL_GRAPH is on"),
    ],
)
def test_a_refusal_leaves_the_visible_devices_alone(npu, device, variables, cause):
    os.environ.update(variables)
    with pytest.raises(OmniError, match=cause):
        resolve_device(device)
    assert os.environ.get(VISIBLE) == variables.get(VISIBLE)


def test_auto_says_so_when_it_passes_over_a_card(npu, fake_smi, caplog):
    fake_smi(info="info-910b3-8card-24.1.rc1.txt")
    npu.init.side_effect = ImportError("libhccl.so: cannot open shared object file")
    assert resolve_device("auto") == "cpu"
    assert "runs on the CPU" in caplog.text
    assert "libhccl.so" in caplog.text


def test_a_backend_without_torch_leaves_torch_npu_alone(npu):
    assert resolve_device("auto", built_for="npu") == "npu:0"
    assert (npu.mock_calls, os.environ["GGML_CANN_WEIGHT_NZ"]) == ([], "off")
    with pytest.raises(OmniError, match="build has no CUDA backend"):
        resolve_device("cuda", built_for="npu")


def test_a_torch_stage_binds_first_and_takes_a_stream_of_its_own(npu, monkeypatch):
    device = MagicMock(type="npu")
    monkeypatch.setattr(torch, "device", {"npu:0": device}.get)
    assert layers.bind(Placement("npu:3", torch.get_num_threads())) is device
    assert npu.mock_calls == [call.set_device("npu:0"), call.Stream(device), call.set_stream(npu.Stream.return_value)]


def test_the_vocoder_stays_on_the_cpu_unless_it_is_placed(npu):
    def devices(**changes):
        return [each.device for each in place(Settings().changed(changes), ["flow", "vocoder"]).values()]

    assert devices(device="npu:2") == ["npu:2", "cpu"]
    assert devices(device="npu:2", **{"stages.vocoder.device": "gpu:0"}) == ["npu:2", "npu:2"]


def test_k_quants_and_a_quantised_cache_are_refused_on_the_npu_only(tiny):
    file = GgufFile(tiny)
    file.tensors["token_embd.weight"] = TensorInfo((512, 512), gguf.GGMLQuantizationType.Q6_K, 0)  # stays on the host
    check_loadable(file, "npu:0", -1, False, "f16")
    with pytest.raises(OmniError, match="kv_cache is q8_0, and ggml-cann aborts"):
        check_loadable(file, "npu:0", -1, True, "q8_0")
    file.tensors["blk.0.ffn_up.weight"] = TensorInfo((256, 512), gguf.GGMLQuantizationType.Q4_K, 0)
    with pytest.raises(OmniError, match="its Q4_K weights would silently run on the CPU"):
        check_loadable(file, "npu:0", -1, False, "f16")
    check_loadable(file, "npu:0", 2, False, "f16")
    check_loadable(file, "cuda:0", -1, True, "q8_0")


def test_the_refusal_comes_before_any_stage_loads(npu, tiny):
    steps = []
    with pytest.raises(OmniError, match="kv_cache is q4_0"):
        open_engine(Settings(model=tiny, device="npu", kv_cache="q4_0"), steps.append)
    assert steps == []


@pytest.mark.parametrize(
    "form", ["graph: nodes = 70, splits = {}, input objects = 9", "graph splits = {} (with bs=256), 2"]
)
def test_a_graph_that_keeps_leaving_the_device_is_refused(tiny, form):
    check_splits(GgufFile(tiny), "npu:0", -1, [form.format(2)])
    with pytest.raises(OmniError, match="6 splits"):
        check_splits(GgufFile(tiny), "npu:0", -1, [form.format(6)])


def test_a_native_fallback_warning_during_warm_up_stops_start_up(npu, tiny, monkeypatch, capfd):
    resolve_device("npu")
    monkeypatch.setattr(FlowModule, "warm_up", lambda _: os.write(2, b"other words\n" + FALLBACK + b"no line end"))
    with pytest.raises(OmniError, match="torch_npu runs aten::mish on the CPU"):
        open_engine(Settings(model=tiny, device="cpu"))
    assert capfd.readouterr().err == "other words\nno line end"


def test_the_fallback_warning_is_an_error_in_python_too_unless_it_is_accepted(npu):
    resolve_device("npu")
    with pytest.raises(UserWarning), refuse_cpu_fallback():
        warnings.warn(FALLBACK.decode(), stacklevel=1)
    os.environ["TORCH_NPU_FALLBACK_CPU_DISABLE"] = "0"
    with refuse_cpu_fallback():
        os.write(2, FALLBACK)


class Device(TorchDispatchMode):
    """Makes torch's `meta` device refuse what an NPU refuses, is known to get wrong, or is slow at."""

    calls = 0
    uploads = None  # since the last result came back; None while the weights load

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name, kwargs = operator.__name__, kwargs or {}
        kwargs.pop("pin_memory", None)  # this torch has no pinned memory
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor) and each.dim()]
        if any(each.is_meta for each in tensors):
            self.calls += 1
            if kwargs.get("device") == torch.device("cpu"):
                self.uploads = None if self.uploads is None else 0
                return torch.zeros(args[0].shape, dtype=args[0].dtype)
            assert all(each.is_meta for each in tensors), f"{name} mixes the device and the host"
            assert not any(each.is_complex() or each.dtype == torch.float64 for each in tensors), name
            assert not any(word in name for word in ("upsample", "fft", "mkldnn")), name
            if name.startswith("gelu"):
                assert kwargs.get("approximate") == "tanh", "it would be the tanh one"
            if name.startswith("index_copy"):
                assert args[1] == 0, "it would rewrite the whole cache"
                assert args[0].is_contiguous(), "it would copy the whole cache"
        elif name.startswith("_to_copy") and kwargs.get("device") == torch.device("meta") and self.uploads is not None:
            self.uploads += 1
            assert self.uploads == 1, "each upload waits for the device"
        return operator(*args, **kwargs)


@pytest.fixture
def device(monkeypatch):
    attention = torch.nn.functional.scaled_dot_product_attention

    def strict_attention(query, key, value, mask):
        if mask is not None:
            assert mask.shape[-2] == query.shape[-2], "a mask must have a row for each query"
            assert mask.dtype == torch.bool, "a mask of numbers is not fused"
        return attention(query, key, value, mask)

    monkeypatch.setattr(layers, "bind", lambda _: torch.device("meta"))
    monkeypatch.setattr(layers, "_NPU", "meta")
    monkeypatch.setattr(torch.ops.npu, "npu_gelu", lambda x, approximate: {"none": x}[approximate], raising=False)
    monkeypatch.setattr(layers.functional, "scaled_dot_product_attention", strict_attention)
    # The token encoder adds its relative positions to the scores, which no fused form takes.
    monkeypatch.setattr(token_encoder, "attend", lambda *operands: layers.attend(*operands[:3], operands[3].bool()))
    with Device() as device:
        yield device


@pytest.mark.parametrize(("module", "seats"), [("apm", 1), ("apm", 2), ("vpm", 1), ("flow", 2), ("vocoder", 1)])
def test_a_torch_module_stays_on_its_device_and_avoids_the_faulty_operations(tiny, device, module, seats):
    model = find_model(Settings(model=tiny, conversations=seats))
    inputs = trial(module, model.bundle, 0)
    loaded = model.loader(module)(Placement("npu:0"))
    device.uploads = 0
    PROBES[module](loaded, inputs)
    if module == "apm":
        PROBES[module](loaded, {"reference_pcm": inputs["pcm"].ravel()})
    assert device.calls > 20


def test_the_device_double_refuses_the_plain_forms(device):
    x = torch.zeros(1, 2, 3, 4, device="meta")
    device.uploads = 0
    forms = {
        "tanh": lambda: torch.nn.functional.gelu(x),
        "rewrite": lambda: x.index_copy_(2, torch.arange(3, device="meta"), x.clone()),
        "not fused": lambda: layers.attend(x, x, x, torch.zeros(3, 3, device="meta")),
        "each upload": lambda: [torch.zeros(2).to("meta") for _ in range(2)],
    }
    for cause, form in forms.items():
        with pytest.raises(AssertionError, match=cause):
            form()


def test_slow_readings_overlap_and_the_peaks_are_kept(monkeypatch):
    together = threading.Barrier(3)
    readings = iter([{"aicore_percent": 4, "hbm_used_mb": 24000}, {"aicore_percent": 84, "hbm_used_mb": 3000}])

    def usage():
        reading = next(readings, None)
        if reading:
            together.wait(60)
        return reading or {}

    monkeypatch.setattr(peaks, "find_card", lambda _: Card("910B3", None, usage))
    with peaks.watch_devices(["cpu", "npu:1", "npu:1"]) as found:
        together.wait(60)
    assert found.pop("npu:1").items() >= {"samples": 2, "aicore_percent": 84, "hbm_used_mb": 24000}.items()
    assert not found


def test_a_reading_comes_from_the_right_chip_by_either_subcommand(fake_smi):
    fake_smi(info="info-910c-2card-25.2.0.txt")
    assert find_card("npu:3").usage() == {"aicore_percent": 0, "hbm_used_mb": 10568, "hbm_total_mb": 65536}
    folder = fake_smi(usages="usages-910c-busy-abridged.txt")
    assert find_card("npu:3").usage()["aicore_percent"] == 12
    assert (folder / "calls").read_text().endswith("info -t usages -i 1\n")


def test_a_run_goes_on_without_readings_and_says_so(fake_smi, caplog):
    fake_smi()
    with peaks.watch_devices(["npu:0"]) as found:
        pass
    assert found == {"npu:0": {"samples": 0}}
    assert "no reading of npu:0" in caplog.text
