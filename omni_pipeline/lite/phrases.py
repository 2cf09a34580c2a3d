"""Cuts the LLM's text into phrases to speak: short at first, so that speech starts soon."""

from __future__ import annotations

import re

TITLES = "Mr|Mrs|Ms|Dr|St|Prof|Mt"  # a full stop after one ends nothing
# Each phrase must be made while the one before it plays, so the longest allowed grows step by step.
_MOST_WORDS = (10, 14, 22, 36)
_LEAST_WORDS = 3
_SENTENCE_END = re.compile(r"[.!?][\"'\u201d\u2019)]*$")
_CLAUSE_END = re.compile(r"[,;:][\"'\u201d\u2019)]*$")
_NO_END = re.compile(rf"(?:\b(?:{TITLES}|vs|e\.g|i\.e|[A-Z])|^\s*\d+)\.$", re.MULTILINE)


class Phrases:
    def __init__(self) -> None:
        self.count = 0
        self.rest = ""

    def add(self, text: str) -> str | None:
        """Return a phrase if `text` begins the next. Only a following space tells a full stop from "3.5"."""
        if not (text[:1].isspace() and self._complete()):
            self.rest += text
            return None
        phrase = self.rest
        self.rest = text
        self.count += 1
        return phrase

    def _complete(self) -> bool:
        words = len(self.rest.split())
        most = _MOST_WORDS[min(self.count, len(_MOST_WORDS) - 1)]
        if self.rest[-1:].isdigit() and words < 2 * most:  # "$5" and "million" are read as one
            return False
        if words >= most:
            return True
        if _SENTENCE_END.search(self.rest) and not _NO_END.search(self.rest):
            return words >= _LEAST_WORDS or self.count > 0
        return words >= max(_LEAST_WORDS, most // 3) and bool(_CLAUSE_END.search(self.rest))
