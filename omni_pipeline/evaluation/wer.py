"""A sentence's word error rate, by the harness's rules."""

from __future__ import annotations

import functools
import string

import jiwer
import opencc
from zhon import hanzi

from omni_pipeline.inputs import Language

_WITHOUT_MARKS = str.maketrans("", "", hanzi.punctuation + string.punctuation.replace("'", ""))


def word_error_rate(text: str, transcript: str, language: Language) -> float:
    """A fraction, which insertions can take over 1. Only the transcript is put into simplified characters."""
    if language == "zh":
        transcript = _simplifier().convert(transcript)
    return float(jiwer.wer(_words(text, language), _words(transcript, language)))


def _words(text: str, language: Language) -> str:
    """Marks leave no space behind. In Chinese each character is a word, and Latin letters keep their case."""
    bare = text.translate(_WITHOUT_MARKS)
    return " ".join(bare) if language == "zh" else bare.lower()


@functools.cache
def _simplifier() -> opencc.OpenCC:
    return opencc.OpenCC("t2s")
