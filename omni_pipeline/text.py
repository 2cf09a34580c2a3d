"""Text from a model, a file or a user, made safe for one line of a terminal or a transcript."""

from __future__ import annotations

import re

# Control characters, Unicode's line breaks, and the marks that reorder what follows them.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]+")


def one_line(text: str) -> str:
    return _UNSAFE.sub(" ", text)
