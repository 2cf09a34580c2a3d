"""Files from ModelScope, which China can reach. MODELSCOPE_ENDPOINT and the client's other variables apply."""

from __future__ import annotations

import os
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from omni_pipeline.errors import OmniError
from omni_pipeline.weights.hub import RemoteFile, reaching

if TYPE_CHECKING:
    from modelscope_hub import HubApi

_ADVICE = "check the name and the network"
_OWNERS = {"openbmb": "OpenBMB"}  # by their names on Hugging Face
_DEFAULTS = {
    # The client would give a file one hour, which for the LLM is 4.5 MB/s. It still gives up on a stalled one.
    "MODELSCOPE_DOWNLOAD_TOTAL_TIMEOUT": str(7 * 24 * 3600),
    # It would ask an address that the hub names, to learn which cloud region this host is in.
    "MODELSCOPE_DOWNLOAD_INTRA_CLOUD": "false",
}


class _ModelScopeFile(RemoteFile):
    """It grows in a folder of its own, since the client removes a file that differs before it has the new one."""

    def partial(self, path: Path) -> Path:
        return super().partial(path).with_suffix(".partial-folder")

    def received(self, path: Path) -> int:
        return sum(each.stat().st_size for each in self.partial(path).rglob("*") if each.is_file())

    def receive(self, path: Path) -> Path:
        return _client().download_file(self.repo, "model", self.name, local_dir=self.partial(path), file_size=self.size)


def look_up(repo: str, name: str, advice: str = _ADVICE) -> RemoteFile:
    owner, slash, rest = repo.partition("/")
    repo = _OWNERS.get(owner, owner) + slash + rest
    client = _client()
    with reaching(repo, name, advice):
        found = _listing(client, repo).get(name)
    if found is None:
        raise OmniError(f"cannot fetch {name} of {repo} (ModelScope lists no such file); {advice}")
    return found


@cache
def _listing(client: HubApi, repo: str) -> dict[str, RemoteFile]:
    files = [each for each in client.list_repo_files(repo, "model") if not each.is_dir]
    return {each.path: _ModelScopeFile(repo, each.path, each.size, each.sha256 or "") for each in files}


@cache
def _client() -> HubApi:
    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, value)
    from modelscope_hub import HubApi  # it reads some of its variables as it is imported

    return HubApi()
