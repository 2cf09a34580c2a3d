"""`make test-aarch64`: the torch backend under qemu-user. Its name keeps it out of `make test-all`.

Emulation computes about 0.2 GFLOP a second, which decides what is here.
"""

import json
import re
import sys

import emulated
import numpy as np
import pytest
import soundfile
from helpers import REPLY, loud, quiet, write_wav

from omni_pipeline.conformance.probes import PROBES
from omni_pipeline.conformance.trials import trial, worst_error
from omni_pipeline.devices.ascend.toolkit import TORCH_NPU, torch_for
from omni_pipeline.minicpm.bundle import Bundle

pytestmark = pytest.mark.timeout(3600)

RELEASES = sorted(" ".join(TORCH_NPU.values()).split(), key=lambda each: list(map(int, re.findall("[0-9]+", each))))
OLDEST = torch_for(RELEASES[0])
NEWEST_FOR_CPU = "2.10.0"  # PyPI's later ones bring gigabytes of CUDA
# Each CANN's best release, with PyTorch's index and without it.
PLANNED = {row.split()[0] for row in TORCH_NPU.values()}
PLANNED |= {each for each in RELEASES if each.startswith(NEWEST_FOR_CPU)}
SETTINGS = "--backend", "torch", "--device", "cpu", "--threads", "1"
LIMITS = {"flow": 0.002, "vocoder": 0.005}  # those of the conformance cases, which allow 0.01 for the others
# One process for all the modules, since importing torch takes a quarter of a minute.
PROBE_EACH = """
import sys
from omni_pipeline.commands import main
from omni_pipeline.conformance.probes import PROBES
folder, side, *settings = sys.argv[1:]
for module in PROBES:
    files = "--in", f"{folder}/{module}.npz", "--out", f"{folder}/{module}-{side}.npz"
    assert main(["probe", module, *files, *settings]) == 0
"""
# The LLM's logits after a prompt and after each of three tokens, for each of its features.
FEED_EACH = """
import sys
from pathlib import Path
import numpy as np
import torch
from omni_pipeline import Settings
from omni_pipeline.backends.builtin.layers import Target
from omni_pipeline.backends.torch import TorchBackend
from omni_pipeline.backends.torch.decoder import Features, TorchDecoder
from omni_pipeline.llm.decoder import Feed
from omni_pipeline.runtime.placement import Placement
from omni_pipeline.weights.gguf_file import GgufFile
from omni_pipeline.weights.hf_config import SparseConfig
torch.set_num_threads(1)
file, cpu = GgufFile(Path(sys.argv[1])), Target(torch.device("cpu"))
few = SparseConfig(kernel_size=2, kernel_stride=1, block_size=4, window_size=4, topk=3, dense_len=21)
features = {"int8": Features("int8"), "int4": Features("int4"), "sparse": Features(sparse=few)}
decoders = {name: TorchDecoder(file, cpu, 1, 64, 16, each) for name, each in features.items()}
decoders["ranks"], _ = TorchBackend(Settings(context=64, tensor_parallel=2)).llm(file, Placement())
logits = {}
for name, decoder in decoders.items():
    logits[name] = [decoder.step([Feed(0, tokens)])[0].logits for tokens in (range(48), [1], [2], [3])]
    decoder.close()
np.savez(sys.argv[2], **logits)
"""


@pytest.fixture
def python(pytestconfig, monkeypatch):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    return lambda torch: emulated.python_with(pytestconfig.cache, torch)


@pytest.mark.parametrize("torch_npu", [RELEASES[0], *sorted(PLANNED)])
def test_every_dependency_has_a_wheel(torch_npu):
    wanted = [*emulated.requirements("ray", "evaluate"), f"torch=={torch_for(torch_npu)}", f"torch-npu=={torch_npu}"]
    wanted += ["attrs", "decorator", "scipy"]  # set-up adds them for CANN
    pins = emulated.uv_pip("compile", "3.11", "-", input="\n".join(wanted))
    assert f"torch-npu=={torch_npu}\n" in pins


@pytest.mark.parametrize(("torch", "fixed"), [(NEWEST_FOR_CPU, "false"), (OLDEST, "true")])
def test_every_module_computes_what_it_does_on_this_host(python, tiny, tmp_path, torch, fixed):
    """With fixed shapes, as on a card, the flow and the vocoder run on torch too."""
    for module in PROBES:
        np.savez(tmp_path / f"{module}.npz", **trial(module, Bundle(tiny), seed=0))
    settings = "-m", tiny, *SETTINGS, "-c", 1024, "--set", f"fixed_shapes={fixed}"
    for side, program in (("here", sys.executable), ("aarch64", python(torch))):
        emulated.run(program, "-c", PROBE_EACH, tmp_path, side, *settings)
    errors = {}
    for module in PROBES:
        got, wanted = (dict(np.load(tmp_path / f"{module}-{side}.npz")) for side in ("aarch64", "here"))
        errors[module], _ = worst_error(got, wanted)
    print(errors)
    assert all(error <= LIMITS.get(module, 0.01) for module, error in errors.items()), errors


@pytest.mark.parametrize("torch", [NEWEST_FOR_CPU, OLDEST])
def test_small_weights_sparse_attention_and_two_ranks_compute_what_they_do_on_this_host(python, tiny, tmp_path, torch):
    for side, program in (("here", sys.executable), ("aarch64", python(torch))):
        emulated.run(program, "-c", FEED_EACH, tiny, tmp_path / side)
    got, wanted = (np.load(tmp_path / f"{side}.npz") for side in ("aarch64", "here"))
    errors = {name: worst_error({name: got[name]}, {name: wanted[name]})[0] for name in wanted}
    print(errors)
    assert max(errors["int8"], errors["int4"]) <= 0.01, errors  # their products are rounded to bfloat16
    assert max(errors["sparse"], errors["ranks"]) <= 1e-4, errors


@pytest.mark.parametrize("case", ["apm", "apm_ref", "vpm", "llm_window", "tts"])
def test_a_conformance_case(python, shared, small, case):
    check = shared / "conformance/check.py"
    out = emulated.run(python(NEWEST_FOR_CPU), check, small, "--only", case, "--", *SETTINGS)
    print(out)
    assert "1 passed, 0 failed" in out


def test_a_whole_conversation(python, tiny, tmp_path):
    recording = write_wav(tmp_path / "in.wav", loud(5), quiet(5))
    words = "-m", "omni_pipeline", "duplex", "-m", tiny, *SETTINGS, "--input", recording, "--stream-interval", 0
    emulated.run(python(NEWEST_FOR_CPU), *words, "--stall-timeout", 1800, "-o", tmp_path / "aarch64")
    emulated.run(sys.executable, *words, "-o", tmp_path / "here")

    assert (tmp_path / "aarch64/transcript.txt").read_text().splitlines() == [f"assistant: {REPLY}"]
    got, wanted = (soundfile.read(tmp_path / side / "reply.wav")[0] for side in ("aarch64", "here"))
    assert len(got) == len(wanted)
    assert np.std(got) == pytest.approx(np.std(wanted), rel=0.1)  # other rounding may draw other codes
    report = json.loads((tmp_path / "aarch64/perf_report.json").read_text())["omni_pipeline"]
    assert (report["status"], report["host"]["processor"]) == ("complete", "aarch64")
