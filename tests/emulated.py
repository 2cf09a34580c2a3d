"""An aarch64 Python with the real aarch64 wheels, which qemu-user runs on any Debian host. It needs no root."""

import os
import shlex
import shutil
import subprocess
import sys
import tomllib

from cann_build import kept
from helpers import ROOT

# What a Kunpeng 920 has: ARMv8.2 with float16 and dot products, and neither SVE nor bfloat16.
_PROCESSOR = "neoverse-n1"
_DEBIAN_PACKAGES = ("python3", "libstdc++6", "libgomp1")
_CPUINFO = """processor\t: {number}
Features\t: fp asimd aes pmull sha1 sha2 crc32 atomics fphp asimdhp cpuid asimdrdm lrcpc dcpop asimddp
CPU implementer\t: 0x41
CPU architecture: 8
CPU variant\t: 0x4
CPU part\t: 0xd0c
CPU revision\t: 1

"""


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, (done.stdout + done.stderr)[-4000:]
    return done.stdout


def requirements(*extras):
    """The project's own and those of `extras`, but for llama-cpp-python, which has no wheel anywhere."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    listed = list(project["dependencies"])
    for extra in extras:
        listed += project["optional-dependencies"][extra]
    return [each for each in listed if not each.startswith("llama-cpp-python")]


def uv_pip(verb, python_version, *words, **options):
    """Unlike pip, uv reads a requirement's markers for the processor that it is told of."""
    target = "--python-platform", "aarch64-manylinux_2_28", "--python-version", python_version
    return run(sys.executable, "-m", "uv", "pip", verb, *target, "--only-binary", ":all:", *words, **options)


def _system(cache):
    """Debian's arm64 packages, unpacked. apt keeps its state here, so the host's own is untouched."""

    def unpack(folder):
        state = folder / "apt"
        for name in ("lists/partial", "archives/partial"):
            (state / name).mkdir(parents=True)
        (state / "status").touch()
        settings = {"APT::Architecture": "arm64", "APT::Architectures": "arm64", "Debug::NoLocking": "true"}
        settings |= {"Dir::State": state, "Dir::State::status": state / "status", "Dir::Cache": state}
        apt = ["apt-get", "-qq", *(f"-o{name}={value}" for name, value in settings.items())]
        subprocess.run([*apt, "update"], capture_output=True)  # a third party's source may have no arm64
        run(*apt, "install", "--download-only", "--no-install-recommends", *_DEBIAN_PACKAGES)
        for package in state.glob("archives/*.deb"):
            run("dpkg-deb", "--extract", package, folder)
        shutil.rmtree(state)

    system = kept(cache, "aarch64-system", _DEBIAN_PACKAGES, unpack)
    # qemu looks for a file here first. Shown the host's own, onnxruntime crashes as it is imported.
    (system / "proc").mkdir(exist_ok=True)
    (system / "proc/cpuinfo").write_text("".join(_CPUINFO.format(number=n) for n in range(os.cpu_count())))
    return system


def python_with(cache, torch):
    """A program that behaves as the `python` of an aarch64 environment with this checkout and that torch."""
    assert shutil.which("qemu-aarch64"), "needs qemu-user (apt install qemu-user)"
    system = _system(cache)
    interpreter = (system / "usr/bin/python3").resolve()
    wanted = [*requirements(), f"torch=={torch}"]

    def make(folder):
        (folder / "bin").mkdir()
        (folder / "pyvenv.cfg").write_text(f"home = {interpreter.parent}\ninclude-system-site-packages = false\n")
        site = folder / "lib" / interpreter.name / "site-packages"
        uv_pip("install", interpreter.name.removeprefix("python"), "--target", site, *wanted)
        (site / "checkout.pth").write_text(f"{ROOT}\n")
        # With itself as argv[0] it is sys.executable too, so that child processes are emulated as well.
        qemu = shlex.join(["qemu-aarch64", "-cpu", _PROCESSOR, "-L", str(system)])
        program = folder / "bin/python"
        program.write_text(f'#!/bin/sh\nexec {qemu} -0 "$0" {shlex.quote(str(interpreter))} "$@"\n')
        program.chmod(0o755)

    return kept(cache, f"aarch64-torch-{torch}", (wanted, _PROCESSOR, str(ROOT)), make) / "bin/python"
