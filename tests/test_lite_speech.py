"""How `lite` reads written text aloud."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from omni_pipeline.lite.espeak import phonemes
from omni_pipeline.lite.spoken import spoken


@pytest.mark.parametrize(
    ("written", "read"),
    [
        (
            "It costs $27.45 and we open at 6:00.",
            "It costs twenty seven dollars and forty five cents and we open at six o'clock.",
        ),
        (
            "In 1969, 3.5% paid £3.50.",
            "In nineteen sixty nine, three point five percent paid three pounds and fifty pence.",
        ),
        ("He came 2nd, with $1.5 million.", "He came second, with one point five million dollars."),
        ("It orbits the Sun. The cat sat. His name is Max.", "It orbits the Sun. The cat sat. His name is Max."),
        ("Prof. Lee vs. Mt. Fuji.", "Professor Lee versus Mount Fuji."),
        ("It is -5°C.", "It is minus five degrees Celsius."),
        ("All done ✅ see [the guide](https://example.org/start) 😊", "All done see the guide"),
        ("Go to https://www.example.org/a/b?c=1, now.", "Go to example dot org, now."),
        ("See docs.python.org/3/library, or ask.", "See docs dot python dot org, or ask."),
        ("Write to help@example.org.", "Write to help at example dot org."),
        ("- **Hello** 👩🏽‍🚀 🇫🇷 ❤️ `café` 你好", "Hello café"),
    ],
)
def test_text_is_read_as_a_person_would(written, read):
    assert spoken(written) == read


def test_a_word_in_capitals_is_not_spelt_out():
    for word in ("STOP", "CAT", "HELLO", "EXIT", "OPEN", "RED", "SALE"):
        assert phonemes(spoken(f"The answer is {word}."), "en") == phonemes(f"The answer is {word.lower()}.", "en")
    for initials in ("FBI", "CPU", "BBC"):
        assert phonemes(spoken(initials), "en") == phonemes(initials, "en")


@given(st.text("0123456789$€%:/.,- aApPmM😊\n*", max_size=40))
def test_any_text_can_be_read(text):
    assert "😊" not in spoken(text)


@pytest.mark.parametrize("name", ["emoji", "price"])
def test_the_replies_from_the_field(shared, name):
    case = json.loads((shared / f"inputs/field/{name}.json").read_text())
    sounds = phonemes(spoken(case["text"]), "en").replace("\u02c8", "").replace("\u02cc", "")
    for words in case["must_not_say"]:
        assert phonemes(words, "en").replace("\u02c8", "").replace("\u02cc", "") not in sounds
