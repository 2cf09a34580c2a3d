"""Checked downloads that resume, from Hugging Face. HF_ENDPOINT, HF_TOKEN and the client's other variables apply."""

from __future__ import annotations

import errno
import glob
import hashlib
import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub
from huggingface_hub.file_download import http_get
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from omni_pipeline.errors import OmniError
from omni_pipeline.weights.cache import exclusively

_ADVICE = "check the name and the network, or set HF_ENDPOINT to a mirror"
_CLIENTS = ("huggingface_hub", "modelscope_hub")
_DISK_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)


@dataclass(frozen=True)
class RemoteFile:
    repo: str
    name: str
    size: int
    etag: str  # SHA-256 of a large file, git's blob hash of a small one

    def partial(self, path: Path) -> Path:
        """Where a download grows. It is named after the content, so that it never continues another version."""
        return path.with_name(f"{path.name}.{hashlib.sha256(self.etag.encode()).hexdigest()[:12]}.partial")

    def received(self, path: Path) -> int:
        """The bytes that an earlier attempt left."""
        partial = self.partial(path)
        return partial.stat().st_size if partial.exists() else 0

    def receive(self, path: Path) -> Path:
        """Continue an earlier attempt, which `hf_hub_download` cannot. It gives the whole file, unchecked."""
        partial = self.partial(path)
        with partial.open("ab") as file:
            if file.tell() < self.size:
                url = huggingface_hub.hf_hub_url(self.repo, self.name)
                sizes = {"resume_size": file.tell(), "expected_size": self.size}
                http_get(url, file, headers=build_hf_headers(), displayed_filename=path.name, **sizes)  # type: ignore[arg-type]
        return partial

    def matches(self, path: Path) -> bool:
        if not path.exists() or path.stat().st_size != self.size:
            return False
        if len(self.etag) not in (40, 64):  # a mirror with tags of its own
            return True
        start = hashlib.sha256() if len(self.etag) == 64 else hashlib.sha1(b"blob %d\0" % self.size)
        with path.open("rb") as file:
            return hashlib.file_digest(file, lambda: start).hexdigest() == self.etag


@contextmanager
def reaching(repo: str, name: str, advice: str) -> Iterator[None]:
    """Turn a client's retry logs and its many kinds of error into one line."""
    levels = {logger: logger.level for logger in map(logging.getLogger, _CLIENTS)}
    for logger in levels:
        logger.setLevel(logging.ERROR)
    try:
        yield
    except OmniError:
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno in _DISK_FAULTS:
            raise OmniError(f"cannot store {name} of {repo}: {error.strerror}") from error
        status = getattr(getattr(error, "response", None), "status_code", None)
        cause = error.__cause__ or error
        first_line = str(cause).strip().partition("\n")[0]
        reason = f"HTTP {status}" if status else f"{type(cause).__name__}: {first_line}"
        raise OmniError(f"cannot fetch {name} of {repo} ({reason[:120]}); {advice}") from error
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)


def look_up(repo: str, name: str, advice: str = _ADVICE) -> RemoteFile:
    with reaching(repo, name, advice):
        found = huggingface_hub.get_hf_file_metadata(huggingface_hub.hf_hub_url(repo, name))
    if found.size is None:
        raise OmniError(f"the hub gives no size for {name} of {repo}")
    return RemoteFile(repo, name, found.size, found.etag or "")


def fetch(remote: RemoteFile, path: Path) -> None:
    """Download it, and check it before it takes its name."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with exclusively(path.parent / ".download.lock", path):
        if not remote.partial(path).exists() and remote.matches(path):  # another process was quicker
            return
        with reaching(remote.repo, remote.name, "run the command again to resume"):
            whole = remote.receive(path)
        is_right = remote.matches(whole)
        if is_right:
            whole.replace(path)
        _remove_partials(path)
        if not is_right:
            raise OmniError(f"{path}: the download does not match the hub's checksum; run the command again")


def _remove_partials(path: Path) -> None:
    """Those of other versions and other hubs too, which nothing would ever continue."""
    for leftover in path.parent.glob(f"{glob.escape(path.name)}.{'[0-9a-f]' * 12}.partial*"):
        if leftover.is_dir():
            shutil.rmtree(leftover)
        else:
            leftover.unlink()


def require_space(folder: Path, size: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if (free := shutil.disk_usage(folder).free) < size:
        raise OmniError(f"{folder} has {free / 1e9:.1f} GB free, and {size / 1e9:.1f} GB are needed")
