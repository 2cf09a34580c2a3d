"""Set-up's choice of versions, for hosts that we do not have."""

import zipfile
from dataclasses import replace
from pathlib import Path

import pytest
from helpers import ROOT

from omni_pipeline import OmniError
from omni_pipeline.devices.ascend.toolkit import TORCH_NPU
from omni_pipeline.devices.nvidia import Gpus
from scripts.installer import venv
from scripts.installer.host import Cann, Host
from scripts.installer.plan import make_plan
from scripts.installer.venv import Contents
from scripts.installer.wishes import Wishes, read_wishes

NUMBERS = [
    "2.14.1",
    "2.14.0",
    "2.13.0",
    "2.12.0",
    "2.11.0",
    "2.10.0",
    "2.9.1",
    "2.9.0",
    "2.8.0",
    "2.7.1",
    "2.6.0",
    "2.5.1",
]
# The releases for which PyTorch's index has each build.
BUILDS = {"cpu": NUMBERS, "cu130": NUMBERS[:8], "cu128": NUMBERS[4:10], "cu126": NUMBERS[:11], "cu118": NUMBERS[9:]}


class Network:
    def __init__(self, *, pytorch, pypi=True, mirrored=()):
        self.pytorch, self.pypi, self.mirrored = pytorch, pypi, mirrored
        self.pages = []

    def __call__(self, package, page):
        if page:
            self.pages.append(page)
            build = page.split("/")[-3]
            return [f"{number}+{build}" for number in BUILDS.get(build, [])] if self.pytorch else []
        if not self.pypi:
            return []
        return [*NUMBERS, *self.mirrored] if package == "torch" else " ".join(TORCH_NPU.values()).split()


def ascend(cann, processor="aarch64"):
    return Host(processor, soc="Ascend910B3", cann=Cann(Path("/cann"), cann))


def nvidia(driver, *capabilities, processor="x86_64", nvcc=None):
    return Host(processor, gpus=Gpus("a card", driver, capabilities), nvcc=nvcc)


def plan(host, network, installed=None, **wishes):
    return make_plan(host, Wishes(**{"with_llama": False} | wishes), Contents(installed or {}), network)


def refusal(*arguments, **options):
    with pytest.raises(OmniError) as caught:
        plan(*arguments, **options)
    return str(caught.value)


# CANN; torch-npu with PyTorch's index; torch-npu on aarch64 without it; whether the vendor lists that CANN.
CANNS = [
    ("8.3.RC1", "2.8.0", "2.8.0", True),
    ("8.3.rc1.alpha003", "2.8.0", "2.8.0", True),
    ("8.3.RC2", "2.8.0", "2.8.0", False),
    ("8.5.0", "2.9.0", "2.9.0", True),
    ("8.5.1", "2.9.0", "2.9.0", False),
    ("8.5.2", "2.9.0", "2.9.0", False),
    ("9.0.0", "2.10.0", "2.10.0", True),
    ("9.0.1", "2.10.0", "2.10.0", False),
    ("9.1.0-beta.3", "2.12.0", "2.10.0.post4", True),
    ("9.1.1", "2.12.0.post2", "2.10.0.post6", True),
    ("9.2.0", "2.14.0", "2.10.0.post7", True),
    ("9.2.1", "2.14.0", "2.10.0.post7", False),
]


@pytest.mark.parametrize(("cann", "best", "without", "listed"), CANNS)
def test_each_cann_with_and_without_each_index(cann, best, without, listed):
    for processor in ("aarch64", "x86_64"):
        chosen = plan(ascend(cann, processor), Network(pytorch=True))
        assert (chosen.accelerator, chosen.torch_npu, chosen.torch.build) == ("npu", best, "cpu")
        assert chosen.torch.version.partition("+")[0] == best.partition(".post")[0]
        assert ("inferred" not in str(chosen)) == listed

    chosen = plan(ascend(cann), Network(pytorch=False))
    assert (chosen.torch_npu, chosen.torch.version) == (without, without.partition(".post")[0])
    assert ("TORCH_INDEX" in str(chosen)) == (without != best)
    assert "needs a CPU build of torch" in refusal(ascend(cann, "x86_64"), Network(pytorch=False))
    for pytorch in (True, False):
        assert "PIP_INDEX_URL" in refusal(ascend(cann), Network(pytorch=pytorch, pypi=False))


def test_a_mirror_among_pips_own_sources_spares_the_foreign_index():
    network = Network(pytorch=True, mirrored=["2.12.0+cpu", "2.12.0+cu130"])
    chosen = plan(ascend("9.1.0"), network)
    assert (chosen.torch.version, chosen.torch.page, network.pages) == ("2.12.0+cpu", None, [])

    network = Network(pytorch=True)
    assert plan(ascend("9.1.0"), network, torch_index="").torch.version == "2.10.0"
    assert not network.pages


@pytest.mark.parametrize(
    ("installed", "torch", "torch_npu", "kept"),
    [
        ({"torch": "2.12.0"}, "2.10.0", "2.10.0.post4", False),  # a CUDA build
        ({"torch": "2.12.0", "torch-npu": "2.12.0"}, "2.10.0", "2.10.0.post4", False),
        ({"torch": "2.8.0", "torch-npu": "2.8.0"}, "2.10.0", "2.10.0.post4", False),  # for an earlier CANN
        ({"torch": "2.9.0"}, "2.9.0", "2.9.0.post6", True),
        ({"torch": "2.11.0+cpu", "torch-npu": "2.11.0.post2"}, "2.11.0+cpu", "2.11.0.post2", True),
    ],
)
def test_a_second_try_on_an_npu_keeps_only_what_suits(installed, torch, torch_npu, kept):
    chosen = plan(ascend("9.1.0"), Network(pytorch=False), installed)
    assert (chosen.torch.version, chosen.torch_npu, chosen.keeps_torch) == (torch, torch_npu, kept)


def test_an_unknown_cann_needs_a_named_release():
    network = Network(pytorch=True)
    for cann in ("10.0.0", "8.2.RC1", None):
        assert "name one with TORCH_NPU=" in refusal(ascend(cann), network)
        assert plan(ascend(cann), network, torch_npu="2.13.0").torch.version == "2.13.0+cpu"
    assert "has no torch-npu 9.9" in refusal(ascend("9.1.0"), network, torch_npu="9.9")
    assert refusal(Host("aarch64", soc="Ascend910B3", why_no_cann="source it"), network) == "source it"


@pytest.mark.parametrize(
    ("host", "best", "without"),
    [
        (nvidia("580.65.06", (9, 0)), "2.13.0", "2.13.0"),
        (nvidia("595.10", (12, 0)), "2.13.0", "2.13.0"),
        (nvidia("580.65.06", (7, 0)), "2.13.0+cu126", "2.7.1"),  # CUDA 13 has left Volta behind
        (nvidia("580.65.06", (6, 1), (8, 6)), "2.13.0+cu126", "2.7.1"),
        (nvidia("570.86.10", (12, 0)), "2.11.0+cu128", "2.10.0"),
        (nvidia("550.54.15", (8, 0)), "2.13.0+cu126", "2.10.0"),
        (nvidia("525.60.13", (7, 5)), "2.13.0+cu126", "2.10.0"),
        (nvidia("550.54.15", (9, 0), processor="aarch64"), "2.13.0+cu126", None),
        (nvidia("515.65.01", (8, 6)), "2.7.1+cu118", None),
        (nvidia("470.82.01"), "2.7.1+cu118", None),
    ],
)
def test_each_cuda_generation_with_and_without_each_index(host, best, without):
    chosen = plan(host, Network(pytorch=True))
    assert (chosen.accelerator, chosen.torch.version) == ("cuda", best)
    if without:
        assert plan(host, Network(pytorch=False)).torch.version == without
    else:
        assert "none could be reached: name a mirror" in refusal(host, Network(pytorch=False))
    assert "PIP_INDEX_URL" in refusal(host, Network(pytorch=False, pypi=False))


def test_a_second_try_on_a_gpu_keeps_only_what_suits():
    host, network = nvidia("550.54.15", (8, 0)), Network(pytorch=False)
    for unsuited in ("2.13.0", "2.13.0+cpu", "2.5.1"):
        assert f"2.10.0, the cu128 build, from pip's index, in place of {unsuited}" in str(
            plan(host, network, {"torch": unsuited})
        )
    assert plan(host, Network(pytorch=False, pypi=False), {"torch": "2.7.1"}).keeps_torch


def test_a_card_that_no_torch_runs_on_is_refused():
    for host in (nvidia("418.87.00"), nvidia("470.82.01", (3, 5))):
        assert "no build of torch is known to run" in refusal(host, Network(pytorch=True))


def test_a_cuda_plan_says_that_its_build_is_long_and_how_to_avoid_it():
    printed = str(plan(nvidia("550.54.15", (8, 0), nvcc=(12, 4)), Network(pytorch=True), with_llama=True))
    (line,) = [line for line in printed.splitlines() if "to be compiled with CUDA 12.4" in line]
    assert "many times the 5 CPU-minutes" in line and "BACKEND=torch" in line


@pytest.mark.parametrize(
    ("host", "needed"),
    [
        (nvidia("550.54.15", (8, 0)), "needs nvcc"),
        (nvidia("550.54.15", (8, 0), nvcc=(13, 0)), "install CUDA 12,"),
        (nvidia("580.65.06", (7, 0), nvcc=(13, 0)), "install CUDA 12,"),
        (nvidia("580.65.06", (12, 0), nvcc=(12, 4)), "install CUDA 12.8 or later"),
        (nvidia("550.54.15", (8, 9), nvcc=(11, 5)), "install CUDA 11.8 or later"),
    ],
)
def test_an_nvcc_that_cannot_serve_is_refused_before_any_download(host, needed):
    line = refusal(host, network=None, with_llama=True)
    assert needed in line and "BACKEND=torch" in line


@pytest.mark.parametrize(
    ("host", "pytorch", "torch", "warns"),
    [
        (Host("x86_64"), True, "2.13.0+cpu", False),
        (Host("x86_64"), False, "2.13.0", True),
        (Host("aarch64"), True, "2.13.0+cpu", False),
        (Host("aarch64"), False, "2.10.0", False),
        (Host("arm64", system="Darwin"), False, "2.13.0", False),
    ],
)
def test_a_host_without_a_card_gets_cuda_only_as_a_last_resort(host, pytorch, torch, warns):
    chosen = plan(host, Network(pytorch=pytorch))
    assert (chosen.accelerator, chosen.torch.version, "3 GB of CUDA" in str(chosen)) == ("cpu", torch, warns)


def test_llama_is_compiled_again_for_another_cann_chip_or_flag():
    host, network = ascend("9.1.0"), Network(pytorch=True)
    built = Contents({"llama-cpp-python": "0.3.38"}, plan(host, network, with_llama=True).llama.mark)
    assert make_plan(host, Wishes(), built, network).keeps_llama
    for wishes in (Wishes(accelerator="cpu"), Wishes(soc_type="Ascend910B4"), Wishes(cmake_args="-DUSE_ACL_GRAPH=ON")):
        assert not make_plan(host, wishes, built, network).keeps_llama
    assert not make_plan(ascend("9.2.0"), Wishes(), built, network).keeps_llama
    assert not make_plan(host, Wishes(), replace(built, versions={}), network).keeps_llama


def test_a_bad_wish_is_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(OmniError, match="TORCH_INDEX should be"):
        read_wishes({"TORCH_INDEX": "mirror.example/whl"})


@pytest.mark.slow
def test_the_real_pip_lists_a_pages_builds_for_this_python(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    monkeypatch.setenv("PIP_CONFIG_FILE", "/dev/null")
    monkeypatch.delenv("PIP_FIND_LINKS", raising=False)
    for name in ("2.12.0+cpu-py3-none-any", "2.11.0+cpu-py3-none-any", "2.13.0+cpu-cp27-cp27m-win32"):
        zipfile.ZipFile(tmp_path / f"torch-{name}.whl", "w").close()
    assert venv.offered("torch", tmp_path.as_uri()) == ["2.12.0+cpu", "2.11.0+cpu"]
    assert venv.offered("torch", (tmp_path / "absent").as_uri()) == []
