"""The conversation's items, as the model gets them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import groupby

from omni_pipeline import Message, ToolCall
from omni_pipeline.events import Floats, Picture
from omni_pipeline.server.openai.realtime.items import Item

# Chat models answer a user. These stand in for one who has said nothing yet, or nothing since the last reply.
_OPENING = "Hello."
_GO_ON = "Go on."
_NO_RESULT = "There is no result yet."
_LONGEST_RECAP = 1000  # characters


def as_messages(items: Sequence[Item], instructions: str | None, cue: str | None = None) -> list[Message]:
    """`cue` is what this one response was asked to do, if anything."""
    messages = [Message("system", instructions)] if instructions else []
    told = [item for item in items if item.type == "function_call" or (item.type == "message" and _parts([item]))]
    results = {item.call_id: item for item in items if item.type == "function_call_output"}
    for role, run in groupby(told, lambda item: item.role):
        if role == "system" and [each.role for each in messages] == ["system"]:
            messages[0] = Message(role, [instructions or "", *_parts(list(run))])
        elif role == "assistant":
            if all(each.role == "system" for each in messages):
                messages.append(Message("user", _OPENING))
            messages += _replies(list(run), results)
        else:
            messages.append(Message(role, _parts(list(run))))
    if all(each.role == "system" for each in messages):
        messages.append(Message("user", cue or _OPENING))
    elif messages[-1].role == "assistant":
        messages.append(Message("user", cue or _GO_ON))
    return messages


def as_recap(items: Sequence[Item]) -> str:
    """The latest words, for the system prompt of a duplex conversation, which cannot be handed messages."""
    lines = [f"{item.role.capitalize()}: {item.text}" for item in items if item.type == "message" and item.text]
    if not lines:
        return ""
    return "The conversation so far:\n" + "\n".join(lines)[-_LONGEST_RECAP:]


def _parts(items: Sequence[Item]) -> list[str | Floats | Picture]:
    parts = [(each.text or "") if each.array is None else each.array for item in items for each in item.content]
    return [part for part in parts if len(part)]


def _replies(items: Sequence[Item], results: dict[str, Item]) -> Iterator[Message]:
    """Each run of calls joins the words before it, and its results follow in its order, wherever they were put."""
    said: list[Item] = []
    for is_call, run in groupby(items, lambda item: item.type == "function_call"):
        if not is_call:
            said = list(run)
            continue
        calls = list(run)
        yield Message("assistant", _parts(said), [ToolCall(name=each.name, arguments=each.text) for each in calls])
        said = []
        for call in calls:
            yield Message("tool", results[call.call_id].text if call.call_id in results else _NO_RESULT)
    if said:
        yield Message("assistant", _parts(said))
