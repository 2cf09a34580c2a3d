"""Written text as a person would read it aloud."""

from __future__ import annotations

import re
import unicodedata

from spokenform import prepare

_LINK_TARGET = re.compile(r"(?<=\])\([^\s)]*\)?")  # of Markdown's [text](address)
_ADDRESS = re.compile(r"\b(?:https?://(?:www\.)?|www\.)([\w-]+(?:\.[\w-]+)*)(?:\S*[\w/])?")
# With no scheme, only the ending tells an address from "km/h" or "Node.js/Deno".
_BARE_ADDRESS = re.compile(r"\b((?:[\w-]+\.)+(?:com|org|net|edu|gov|io|ai|co|dev|uk|cn))/(?:\S*[\w/])?")
_EMAIL = re.compile(r"\b([\w.+-]+)@([\w-]+(?:\.[\w-]+)+)")
_BULLET = re.compile(r"^\s*[-+•]\s", re.MULTILINE)
_MARKUP = re.compile(r"[#_`~|\[\]{}\x00-\x1f]|(?<!\d )(?<!\d)\*|\*(?! ?\d)")  # a star between numbers is "times"
# eSpeak spells out a sign's CAT. In lower case it still spells the initials that it knows or cannot pronounce.
_CAPITALS = re.compile(r"\b[A-Z]{3,}\b")
_SHORT_FORMS = {"Mt": "Mount", "Prof": "Professor", "vs": "versus"}  # eSpeak knows Mr, Dr, St and etc, but not these
_SHORT_FORM = re.compile(rf"\b({'|'.join(_SHORT_FORMS)})\b\.?")
_LAST_LATIN = 0x24F
_READ_SYMBOLS = "°"
_UNREAD_KINDS = ("So", "Sk", "Me", "Cf", "Co", "Cn", "Cs")  # emoji, and what joins and tints them


def spoken(text: str) -> str:
    """An address is read as its site's name. Emoji, markup, and scripts that the voice cannot read are left out."""
    text = _LINK_TARGET.sub("", text)
    for pattern in (_ADDRESS, _BARE_ADDRESS):
        text = pattern.sub(lambda address: _dotted(address[1]), text)
    text = _EMAIL.sub(lambda address: f"{_dotted(address[1])} at {_dotted(address[2])}", text)
    text = _MARKUP.sub(" ", _BULLET.sub(" ", text))
    text = "".join(character if _is_read(character) else " " for character in unicodedata.normalize("NFC", text))
    # Its abbreviations take a sentence's last word for one: "the Sun." would be "the Sunday".
    text = prepare(" ".join(text.split()), language="en", expand_abbreviations=False).spoken_text
    text = _SHORT_FORM.sub(lambda short: _SHORT_FORMS[short[1]], text)
    return _CAPITALS.sub(lambda word: word[0].lower(), text)


def _dotted(name: str) -> str:
    return name.replace(".", " dot ")


def _is_read(character: str) -> bool:
    kind = unicodedata.category(character)
    if kind[0] in "LM" and ord(character) > _LAST_LATIN:
        return unicodedata.name(character, "").startswith(("LATIN", "GREEK"))
    return character in _READ_SYMBOLS or kind not in _UNREAD_KINDS
