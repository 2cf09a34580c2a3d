"""The CANN toolkit on this host, and the torch-npu releases that go with it."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import NamedTuple

from omni_pipeline.devices.ascend.process import SOURCE_CANN
from omni_pipeline.errors import OmniError

# The vendor's table, newest first. torch has the same number without `.postN`.
TORCH_NPU = {
    "9.2.0": "2.14.0 2.13.0 2.12.0.post3 2.11.0.post3 2.10.0.post7 2.9.0.post9 2.7.1.post11",
    "9.1.0": "2.12.0 2.11.0 2.10.0.post4 2.9.0.post6 2.7.1.post8",
    "9.1.x": "2.12.0.post2 2.11.0.post2 2.10.0.post6 2.9.0.post8 2.7.1.post10",
    "9.0.0": "2.10.0 2.9.0.post2 2.8.0.post4 2.7.1.post4",
    "8.5.0": "2.9.0 2.8.0.post2 2.7.1.post2 2.6.0.post5",
    "8.3.RC1": "2.8.0 2.7.1 2.6.0.post3",
}
# Releases differ in which file states the version.
VERSION_FILES = ("ascend_toolkit_install.info", "*/ascend_toolkit_install.info", "version.cfg", "version.info")


class Pairing(NamedTuple):
    releases: list[str]  # of torch-npu, best first
    basis: str  # why they are thought to suit


def toolkit_home() -> Path:
    home = os.environ.get("ASCEND_TOOLKIT_HOME")
    if not home:
        raise OmniError(f"ASCEND_TOOLKIT_HOME is not set: {SOURCE_CANN}")
    if not (Path(home) / "lib64/libascendcl.so").exists():
        raise OmniError(f"ASCEND_TOOLKIT_HOME is {home}, which has no lib64/libascendcl.so: {SOURCE_CANN}")
    return Path(home)


def toolkit_version(home: Path) -> str | None:
    for pattern in VERSION_FILES:
        for path in sorted(home.glob(pattern)):
            # version.cfg has `toolkit_running_version=[internal number:release]`.
            if match := re.search(r"version=(?:\[.*:)?([0-9][^\s\]]*)", path.read_text(errors="replace"), re.I):
                return match[1]
    return None


def pairing_for(cann: str) -> Pairing:
    """The torch-npu releases for `cann`; none if the table lacks its series. A beta counts as its release."""
    series = [row for row in TORCH_NPU if row.split(".")[:2] == cann.split(".")[:2]]
    listed = [row for row in series if row.endswith(".x") or re.match(rf"{re.escape(row)}(?![0-9])", cann, re.I)]
    releases = [release for row in listed or series for release in TORCH_NPU[row].split()]
    if series and not listed:
        return Pairing(releases, f"inferred for CANN {cann}, since the vendor lists only {series[0]} of its series")
    return Pairing(releases, f"as listed for CANN {cann}")


def torch_for(torch_npu: str) -> str:
    return ".".join(re.findall(r"[0-9]+", torch_npu)[:3])
