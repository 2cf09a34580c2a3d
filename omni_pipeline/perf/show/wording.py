"""Wording by key, in the reader's language."""

from __future__ import annotations

from omni_pipeline.perf.remarks import Remark
from omni_pipeline.perf.show import chinese, english

LANGUAGES = {"en": english.WORDS, "zh": chinese.WORDS}


class Wording:
    def __init__(self, language: str) -> None:
        self._words = LANGUAGES[language]

    def __call__(self, key: str, /, **values: object) -> str:
        return self._words[key].format(**values)

    def remark(self, found: Remark) -> str:
        named = {"figure": self(found.values["figure"])} if "figure" in found.values else {}
        return self(found.code, **found.values | named)


def number(value: float | None, digits: int = 0, unit: str = "") -> str:
    return "-" if value is None else f"{value:.{digits}f} {unit}".strip()
