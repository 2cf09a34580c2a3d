"""Text to IPA phonemes through eSpeak NG. That library is GPL-3, and nothing else in the project loads it."""

from __future__ import annotations

import ctypes
import os
import re
import tempfile
import threading
import unicodedata
from functools import cache
from pathlib import Path

import espeakng_loader

from omni_pipeline.errors import OmniError
from omni_pipeline.lite.phrases import TITLES

_SYNCHRONOUS = 2
_DONT_EXIT = 0x8000  # without it, a missing data file ends the whole process
_UTF8 = 1
_IPA = 2
_LONGEST_PATH = 140  # eSpeak keeps its data's path in 160 bytes
# A clause, and the mark after it: eSpeak drops punctuation, which the voice needs for its melody.
_CLAUSE = re.compile(r"(.+?)(?:([,.;:!?])[,.;:!?\"'\u201d\u2019)]*(?:\s+|$)|$)", re.DOTALL)
_TITLE = re.compile(rf"\b({TITLES})\.")
_MARKUP = re.compile(r"[*#_`~|<>\[\]{}\x00-\x1f]")
_LANGUAGE_SWITCH = re.compile(r"\([^)]*\)")

_lock = threading.Lock()  # the library's state belongs to the process


@cache
def _library() -> tuple[ctypes.CDLL, object]:
    """The library, and any temporary folder that has to live as long."""
    library = ctypes.CDLL(espeakng_loader.get_library_path())
    data = Path(espeakng_loader.get_data_path())
    keep = None
    if len(os.fsencode(data)) > _LONGEST_PATH:
        keep = tempfile.TemporaryDirectory(prefix="omni-espeak-")
        Path(keep.name, data.name).symlink_to(data)
        data = Path(keep.name, data.name)
    library.espeak_TextToPhonemes.restype = ctypes.c_char_p
    if library.espeak_Initialize(_SYNCHRONOUS, 0, os.fsencode(data), _DONT_EXIT) <= 0:
        raise OmniError(f"eSpeak NG cannot read its data in {data}: reinstall espeakng-loader")
    return library, keep


def phonemes(text: str, voice: str) -> str:
    clauses = []
    with _lock:
        library, _ = _library()
        if library.espeak_SetVoiceByName(voice.encode()):
            raise OmniError(f"eSpeak NG has no voice named {voice}: reinstall espeakng-loader")
        for words, mark in _CLAUSE.findall(_TITLE.sub(r"\1", _MARKUP.sub(" ", text)).strip()):
            data = ctypes.create_string_buffer(words.encode())
            cursor = ctypes.c_void_p(ctypes.addressof(data))
            parts = []
            while cursor.value:
                parts.append((library.espeak_TextToPhonemes(ctypes.byref(cursor), _UTF8, _IPA) or b"").decode())
            if spoken := _LANGUAGE_SWITCH.sub("", " ".join(parts)).strip():
                clauses.append(spoken + mark)
    return unicodedata.normalize("NFD", " ".join(clauses))
