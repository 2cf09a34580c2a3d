"""Takes out of a text what a user would not want to send: credentials, and what names a person or a machine."""

from __future__ import annotations

import getpass
import os
import re
import socket
from contextlib import suppress
from pathlib import Path

HIDDEN = "[hidden]"

_SECRET_NAME = r"[\w-]*(?:token(?!izer|s\b|2wav)|secret|passw(?:or)?d|credential|api[_-]?key|access[_-]?key|auth)[\w-]*"
_SHORTEST_SECRET = 6  # a shorter value is a switch, such as 1 or true, and would be found all over the text
_PATTERNS = {
    # Any part of a URL can be the credential, and a private mirror's name tells where the user works.
    r"\b([a-z][a-z0-9+]*://)(?!/)[^\s'\"]+": rf"\1{HIDDEN}",
    r"\b(host=')[^']+": rf"\1{HIDDEN}",  # as urllib3 names a mirror
    r"\b(with url: |broken by .*': )/\S*": rf"\1{HIDDEN}",
    rf"\b({_SECRET_NAME}=)[^\s'\"]+": rf"\1{HIDDEN}",
    r"\b(Bearer )\S+": rf"\1{HIDDEN}",
    r"\bhf_[a-z0-9]{20,}|\b(?:ms|sk)-[\w-]{20,}": HIDDEN,
    r"^(\s*(?:[\w ]*Serial Number|[\w ]*UUID|V?Die ID|NDie ID|(?:Module |Chassis )?SN)\s*:\s*)\S.*": rf"\1{HIDDEN}",
}


def redact(text: str) -> str:
    for value in _secret_values():
        text = text.replace(value, HIDDEN)
    for pattern, replacement in _PATTERNS.items():
        text = re.sub(pattern, replacement, text, flags=re.I | re.M)
    home = str(Path.home())
    if home != "/":
        text = re.sub(rf"{re.escape(home)}(?![\w.-])", "~", text)
    for name in _own_names():
        text = re.sub(rf"(?<![\w-]){re.escape(name)}(?![\w-])", HIDDEN, text)
    return text


def is_secret(name: str) -> bool:
    return bool(re.fullmatch(_SECRET_NAME, name, re.I))


def _secret_values() -> list[str]:
    values = [value for name, value in os.environ.items() if is_secret(name) and len(value) >= _SHORTEST_SECRET]
    return sorted(values, key=len, reverse=True)  # one may hold another


def _own_names() -> list[str]:
    names = [socket.gethostname()]
    with suppress(KeyError, OSError):  # a container's user may have no name
        names.append(getpass.getuser())
    return [name for name in names if len(name) > 3 and name not in ("root", "localhost")]
