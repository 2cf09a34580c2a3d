"""What a model is told of its tools and of a schema, where its own template does not say it."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

from omni_pipeline.events import Tool


def as_function(tool: Tool) -> dict[str, Any]:
    """A tool as chat templates take it."""
    function = {"name": tool.name, "description": tool.description, "parameters": dict(tool.parameters)}
    return {"type": "function", "function": function}


def describe_tools(tools: Sequence[Tool]) -> str:
    listing = "\n".join(json.dumps(as_function(tool)["function"], ensure_ascii=False) for tool in tools)
    return (
        f"You have these tools:\n{listing}\n"
        "When one of them can do what the user asks, call it like this, and its result will follow:\n"
        '<tool_call>\n{"name": "the name", "arguments": {"a parameter": "its value"}}\n</tool_call>\n'
        "Otherwise answer in words."
    )


def describe_schema(schema: Mapping[str, Any]) -> str:
    return f"Give your answer as JSON that follows this schema: {json.dumps(dict(schema), ensure_ascii=False)}"
