"""The CANN toolkit on this host, and the torch-npu releases that go with it."""

from __future__ import annotations

import os
import re
import sys
from pathlib import Path

from omni_pipeline.devices.ascend.process import SOURCE_CANN
from omni_pipeline.errors import OmniError

# The vendor's table, newest first. torch has the same number without `.postN`.
_TORCH_NPU = {
    r"9\.2\.0": "2.14.0 2.13.0 2.12.0.post3 2.11.0.post3 2.10.0.post7 2.9.0.post9 2.7.1.post11",
    r"9\.1\.0": "2.12.0 2.11.0 2.10.0.post4 2.9.0.post6 2.7.1.post8",
    r"9\.1\.[0-9]+": "2.12.0.post2 2.11.0.post2 2.10.0.post6 2.9.0.post8 2.7.1.post10",
    r"9\.0\.0": "2.10.0 2.9.0.post2 2.8.0.post4 2.7.1.post4",
    r"8\.5\.0": "2.9.0 2.8.0.post2 2.7.1.post2 2.6.0.post5",
    r"8\.3\.RC1": "2.8.0 2.7.1 2.6.0.post3",
}


def toolkit_home() -> Path:
    home = os.environ.get("ASCEND_TOOLKIT_HOME")
    if not home:
        raise OmniError(f"ASCEND_TOOLKIT_HOME is not set: {SOURCE_CANN}")
    if not (Path(home) / "lib64/libascendcl.so").exists():
        raise OmniError(f"ASCEND_TOOLKIT_HOME is {home}, which has no lib64/libascendcl.so: {SOURCE_CANN}")
    return Path(home)


def toolkit_version(home: Path) -> str | None:
    """CANN's version. Releases differ in which file states it."""
    for pattern in ("ascend_toolkit_install.info", "*/ascend_toolkit_install.info", "version.cfg", "version.info"):
        for path in sorted(home.glob(pattern)):
            # version.cfg has `toolkit_running_version=[internal number:release]`.
            if match := re.search(r"version=(?:\[.*:)?([0-9][^\s\]]*)", path.read_text(errors="replace"), re.I):
                return match[1]
    return None


def torch_npu_releases(cann: str) -> list[str]:
    """The releases that suit `cann`, newest first; none if the table lacks it. A beta counts as its release."""
    rows = (row for pattern, row in _TORCH_NPU.items() if re.match(rf"{pattern}(?![0-9])", cann, re.I))
    return [release for row in rows for release in row.split()]


def torch_for(torch_npu: str) -> str:
    return ".".join(re.findall(r"[0-9]+", torch_npu)[:3])


if __name__ == "__main__":  # scripts/setup.sh asks which torch-npu to install
    try:
        cann = toolkit_version(toolkit_home()) or "of unknown version"
    except OmniError as error:
        sys.exit(f"error: {error}")
    if not torch_npu_releases(cann):
        sys.exit(f"error: no torch-npu is known for CANN {cann}: name one with TORCH_NPU=")
    print(torch_npu_releases(cann)[0])
