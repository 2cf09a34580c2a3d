"""How `lite`'s models are shown earlier calls and their results."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from omni_pipeline.llm.layout import ChatMl, Entry, Layout, joined_texts
from omni_pipeline.llm.tokenizer import Piece

_CALLING = "One moment."
_CUE = "Answer me from that result, in plain words."


class ResultsInWords(Layout):
    """These models copy any markup that they see: they would make another call, or read its tags aloud."""

    def _with_calls_as_text(self, history: Sequence[Entry]) -> Sequence[Entry]:
        entries: list[Entry] = []
        names: list[str] = []  # of the latest calls
        for is_result, run in groupby(history, lambda entry: entry.role == "tool"):
            if is_result:
                entries.append(_as_words(list(run), names))
                continue
            for entry in run:
                names = [call.name for call in entry.calls]
                entries.append(_without_calls(entry))
        return entries


class SmolLayout(ResultsInWords, ChatMl):
    """SmolLM2's prompt."""


def _without_calls(entry: Entry) -> Entry:
    if not entry.calls:
        return entry
    has_words = any(not isinstance(piece, str) or piece.strip() for piece in entry.joined())
    return replace(entry, items=entry.items if has_words else [[_CALLING]], calls=())


def _as_words(results: Sequence[Entry], names: Sequence[str]) -> Entry:
    pieces: list[Piece] = []
    for number, result in enumerate(results):
        name = names[number] if number < len(names) else "the tool"
        pieces += [f"The result of {name} is: ", *result.joined(), "\n"]
    return Entry("user", [joined_texts([*pieces, _CUE])])
