"""When `lite` calls a tool. Its models fill in a call well, but were not trained to begin one, and never do."""

from __future__ import annotations

import re
from dataclasses import replace

from omni_pipeline.events import Tool
from omni_pipeline.inputs import Request

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")  # also within getWeather and get_weather
_ENDING = re.compile(r"(?<=\w{3})(ing|ed|es|s|e)$")
# They say nothing of what a tool is for.
_COMMON_WORDS = (
    "a about all an and any are as ask at be by call called can current currently do does find for from function get "
    "give given has have how i if in information into is it its look me my no not now of off on one or our out please "
    "provide return s should some specific specified tell that the their them then they this to tool up use user want "
    "was we what when where which who will with you your"
)


def with_call_decided(request: Request) -> Request:
    """A call is required if the user's last message has a word of a tool's name or description.

    The model chooses among the tools that share the most words with it.
    """
    form = request.form
    role, parts = request.messages[-1]
    if role != "user" or form.must_call or not form.callable:
        return request
    said = _stems(" ".join(part for part in parts if isinstance(part, str)))
    counts = [len(said & _subject(tool)) for tool in form.callable]
    if not max(counts):
        return request
    likeliest = tuple(tool for tool, count in zip(form.callable, counts, strict=True) if count == max(counts))
    return replace(request, form=replace(form, callable=likeliest, must_call=True, parallel=False))


def _subject(tool: Tool) -> set[str]:
    """Without its parameters: "the weather in a city" is not about cities."""
    parameters = _stems(" ".join(tool.parameters.get("properties") or ()))
    return (_stems(tool.name) | (_stems(tool.description) - parameters)) - _stems(_COMMON_WORDS)


def _stems(text: str) -> set[str]:
    return {_ENDING.sub("", word.lower()) for word in _WORD.findall(text)}
