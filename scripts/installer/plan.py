"""From the host, the user's wishes and what can be reached, to what will be installed. It changes nothing."""

from __future__ import annotations

from dataclasses import dataclass, field

from omni_pipeline.devices.ascend.toolkit import Pairing, pairing_for, torch_for
from omni_pipeline.errors import OmniError
from scripts.installer.host import Host
from scripts.installer.llama_build import LlamaBuild, plan_llama
from scripts.installer.torch_builds import Number, Offered, Sources, Torch, cuda_builds, identify
from scripts.installer.venv import LOGS, Contents
from scripts.installer.wishes import Wishes

_TESTED = (2, 13)  # the torch that the tests run on
_MIRROR = "name a mirror of PyTorch's index in TORCH_INDEX, or a page of its wheels in PIP_FIND_LINKS"


@dataclass
class Plan:
    accelerator: str
    about_host: str
    contents: Contents  # of .venv, before
    torch: Torch
    torch_npu: str | None = None
    torch_npu_basis: str = ""
    llama: LlamaBuild | None = None  # None: the torch backend needs none
    notes: list[str] = field(default_factory=list)

    @property
    def keeps_torch(self) -> bool:
        return self.contents.versions.get("torch") == self.torch.version

    @property
    def keeps_llama(self) -> bool:
        is_there = "llama-cpp-python" in self.contents.versions
        return self.llama is not None and is_there and self.contents.llama_build == self.llama.mark

    def __str__(self) -> str:
        rows = {"host": self.about_host, "torch": self._about_torch()}
        if self.torch_npu:
            rows["torch-npu"] = f"{self.torch_npu}, {self.torch_npu_basis}"
        if self.llama is None:
            rows["llama.cpp"] = "not needed by the torch backend"
        elif self.keeps_llama:
            rows["llama.cpp"] = f"already compiled {self.llama.target}"
        else:
            rows["llama.cpp"] = f"to be compiled {self.llama.target}; {self.llama.cost}"
        lines = [f"  {name:11}{text}" for name, text in rows.items()]
        return "\n".join([f"The plan for {self.accelerator}:", *lines, *(f"note: {note}" for note in self.notes)])

    def _about_torch(self) -> str:
        torch = self.torch
        build = "a CPU build" if torch.build == "cpu" else f"the {torch.build} build"
        if self.keeps_torch:
            return f"{torch.version}, {build}, already installed"
        text = f"{torch.version}, {build}, from {'PyTorch' if torch.page else 'pip'}'s index"
        if old := self.contents.versions.get("torch"):
            text += f", in place of {old}"
        return text


def make_plan(host: Host, wishes: Wishes, contents: Contents, offered: Offered) -> Plan:
    """A torch that is installed stays if it suits, and is replaced if it does not."""
    accelerator = wishes.accelerator or _fitted(host)
    llama = plan_llama(accelerator, host, wishes) if wishes.with_llama else None  # its refusals need no network
    sources = Sources(host, offered, wishes.torch_index)
    installed = identify(contents.versions.get("torch", ""), host)
    if accelerator == "npu":
        plan = _for_npu(sources, contents, installed, _pairing(host, wishes))
    elif accelerator == "cuda":
        plan = _for_cuda(sources, contents, installed)
    else:
        plan = _for_cpu(sources, contents, installed)
    plan.llama = llama
    plan.notes += [f"{tool} is here but lists no card; run it to see why" for tool in host.silent_tools]
    plan.notes += [f"{wish} is kept from the last set-up; an empty value forgets it" for wish in wishes.recalled]
    return plan


def _fitted(host: Host) -> str:
    if host.soc:
        return "npu"
    return "cuda" if host.gpus else "cpu"


def _nearness(number: Number) -> int:
    """The tested release comes first, then older ones, and last those that came after it."""
    behind = 100 * (_TESTED[0] - number[0]) + _TESTED[1] - number[1]
    return behind if behind >= 0 else 1000 - behind


def _for_cpu(sources: Sources, contents: Contents, installed: Torch | None) -> Plan:
    processor = sources.host.processor
    if torch := installed or sources.best(["cpu"], _nearness):
        return Plan("cpu", processor, contents, torch)
    _require_index(sources)
    torch = min(sources.own(), key=lambda each: _nearness(each.number))
    note = f"no CPU build of torch could be reached, so this one brings 3 GB of CUDA. To avoid that, {_MIRROR}"
    return Plan("cpu", processor, contents, torch, notes=[note])


def _for_cuda(sources: Sources, contents: Contents, installed: Torch | None) -> Plan:
    host = sources.host
    gpus = host.gpus
    builds = ["cu128"]  # with no card in sight, as while an image is built: the one that most drivers and cards run
    if gpus:
        builds = cuda_builds(gpus.cuda, gpus.capabilities or [(7, 0)])  # only an old driver cannot name the card
    about_gpus = str(gpus or "a card that no driver lists")
    if not builds:
        raise OmniError(f"no build of torch is known to run on {about_gpus}: update the driver, or ACCELERATOR=cpu")
    torch = installed if installed and installed.build in builds else sources.best(builds, _nearness)
    if torch is None:
        _require_index(sources)
        raise OmniError(f"{about_gpus} needs a {' or '.join(builds)} torch, and none could be reached: {_MIRROR}")
    return Plan("cuda", f"{host.processor}, {about_gpus}", contents, torch)


def _pairing(host: Host, wishes: Wishes) -> Pairing:
    if wishes.torch_npu:
        return Pairing([wishes.torch_npu], "as TORCH_NPU asks")
    if host.cann is None:
        raise OmniError(host.why_no_cann)
    version = host.cann.version or "of unknown version"
    pairing = pairing_for(version)
    if not pairing.releases:
        raise OmniError(f"no torch-npu is known for CANN {version}: name one with TORCH_NPU=")
    return pairing


def _for_npu(sources: Sources, contents: Contents, installed: Torch | None, pairing: Pairing) -> Plan:
    """torch-npu dictates torch's number, and refuses to start beside a CUDA build."""
    host = sources.host
    by_number = _torch_npu_by_number(sources, contents, installed, pairing)
    numbers = list(by_number)

    def rank(number: Number) -> int | None:
        return numbers.index(number) if number in numbers else None

    suits = installed is not None and installed.build == "cpu" and installed.number in numbers
    torch = installed if suits else sources.best(["cpu"], rank)
    if torch is None:
        wanted = ", ".join(torch_for(release) for release in by_number.values())
        raise OmniError(f"torch-npu needs a CPU build of torch ({wanted}), and none could be reached: {_MIRROR}")
    cann = f"CANN {host.cann.version or 'of unknown version'}" if host.cann else "no CANN"
    plan = Plan("npu", f"{host.processor}, {host.soc or 'no card listed'}, {cann}", contents, torch)
    plan.torch_npu, plan.torch_npu_basis = by_number[torch.number], pairing.basis
    if not suits and torch.number != numbers[0]:
        newest = by_number[numbers[0]]
        plan.notes.append(f"no CPU build of the torch for torch-npu {newest} could be reached. For that, {_MIRROR}")
    return plan


def _torch_npu_by_number(
    sources: Sources, contents: Contents, installed: Torch | None, pairing: Pairing
) -> dict[Number, str]:
    """For each number of torch, the best torch-npu that can be had."""
    present = contents.versions.get("torch-npu", "")
    if installed and installed.build == "cpu" and present in pairing.releases and _number(present) == installed.number:
        return {installed.number: present}
    available = sources.offered("torch-npu", None)
    by_number: dict[Number, str] = {}
    for release in pairing.releases:
        if release in available:
            by_number.setdefault(_number(release), release)
    if not by_number:
        _require_index(sources)
        releases = ", ".join(pairing.releases)
        raise OmniError(
            f"pip's index has no torch-npu {releases} for this Python: try another PYTHON, or another index"
        )
    return by_number


def _number(torch_npu: str) -> Number:
    return tuple(map(int, torch_for(torch_npu).split(".")))


def _require_index(sources: Sources) -> None:
    if not sources.own():
        problem = f"pip's index does not answer, or has no torch for this Python and system (see {LOGS}/index.log)"
        raise OmniError(f"{problem}: check the network, or name a mirror in PIP_INDEX_URL")
