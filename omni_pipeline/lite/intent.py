"""What a user's words mean for the floor: carry on, be quiet, or here is the rest of my question."""

from __future__ import annotations

import re

# Whisper spells these sounds in many ways, and sometimes letter by letter.
_HUM = r"[hm]+|u+[hm]+|h+u+[hm]+|a+h+a*|o+h*|e+r+m*|e+h+|ha(?:ha)*|uhuh|em|hem"
_AGREEMENT = (
    r"yeah|yes|yep|yup|ok|okay|right|all right|alright|sure|wow|cool|nice|great|good|true|really|interesting|exactly"
    r"|i see|got it|go on|carry on|keep going|continue|please"
)
_HUSH = r"stop|stop it|stop talking|wait|hold on|hang on|quiet|be quiet|shut up|enough|that s enough|never mind"
_ONLY_HUMS = re.compile(rf"(?:(?:{_HUM}) )*")
_ONLY_LISTENING = re.compile(rf"(?:(?:{_HUM}|{_AGREEMENT}) )*")
_ONLY_HUSHING = re.compile(rf"(?:(?:{_HUM}|{_HUSH}|ok|okay|no|please|thanks) )+")
_MOST_WORDS = 8  # of any of these
_MOST_GUESSED_WORDS = 3
_LEAST_CONFIDENCE = 0.45  # hums score 0.1 to 0.4, and clear words 0.5 to 0.9
_SOUND_NAME = re.compile(r"\[[^]]*\]|\([^)]*\)|\*[^*]*\*")  # such as [cough]


def has_words(text: str) -> bool:
    return bool(_words(text))


def is_hum(text: str) -> bool:
    """Nothing, or a sound such as "mm-hmm" or "um"."""
    return _is_only(_ONLY_HUMS, text)


def is_backchannel(text: str) -> bool:
    """Nothing, or what a listener says to show that they follow."""
    return _is_only(_ONLY_LISTENING, text)


def is_mumble(text: str, confidence: float) -> bool:
    """A few words that Whisper only guessed at. It writes a hum as any words that sound a little like it."""
    return len(_words(text)) <= _MOST_GUESSED_WORDS and confidence < _LEAST_CONFIDENCE and not is_hush(text)


def is_hush(text: str) -> bool:
    """A request for silence, and no more."""
    return _is_only(_ONLY_HUSHING, text) and bool(re.search(rf"\b(?:{_HUSH}) ", _spaced(text)))


def trails_off(text: str) -> bool:
    """Whisper closes a sentence that sounded complete."""
    return text.endswith("...") or not text.endswith((".", "?", "!"))


def joined(first: str, second: str) -> str:
    """Two parts of one question. The full stop that Whisper put at the pause would tell the LLM otherwise."""
    return f"{first.rstrip('. ')} {second}"


def _is_only(pattern: re.Pattern[str], text: str) -> bool:
    return len(_words(text)) <= _MOST_WORDS and bool(pattern.fullmatch(_spaced(text)))


def _words(text: str) -> list[str]:
    return re.findall(r"[^\W_]+", _SOUND_NAME.sub(" ", text.lower()))


def _spaced(text: str) -> str:
    return "".join(f"{word} " for word in _words(text))
