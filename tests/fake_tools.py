"""Stand-ins for npu-smi and for sysfs, made from the real outputs in ../shared. PYTEST_DONT_REWRITE"""

import os

import pytest

_SCRIPT = """#!/bin/sh
case "$2" in "") name=info;; -m) name=map;; *) name=$3;; esac
echo "$*" >> "{folder}/calls"
cat "{folder}/$name" 2>/dev/null || {{ echo "This device does not support querying $name."; exit 215; }}
"""
# As on the 8-card Kunpeng hosts.
_NODE_OF_BUS = {"c1": 6, "c2": 6, "81": 4, "82": 4, "01": 0, "02": 0, "41": 2, "42": 2}


@pytest.fixture
def fake_tool(tmp_path, monkeypatch):
    folder = tmp_path / "tools"
    folder.mkdir()
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")

    def make(name, script):
        (folder / name).write_text(script.format(folder=folder))
        (folder / name).chmod(0o755)
        return folder

    return make


@pytest.fixture
def fake_smi(fake_tool, shared):
    """Put an npu-smi on PATH that answers `info`, `map`, `topo`, `usages` and `board` with samples, or else fails."""

    def make(**samples):
        folder = fake_tool("npu-smi", _SCRIPT)
        for subcommand, name in samples.items():
            (folder / subcommand).write_bytes((shared / "inputs/npu-smi" / name).read_bytes())
        return folder

    return make


def kunpeng(root, cores=24, buses=_NODE_OF_BUS):
    """A sysfs of eight nodes."""
    files = {f"devices/system/node/node{n}/cpulist": f"{n * cores}-{(n + 1) * cores - 1}" for n in range(8)}
    for name, text in (files | {f"bus/pci/devices/0000:{bus}:00.0/numa_node": n for bus, n in buses.items()}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root
