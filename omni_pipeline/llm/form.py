"""Checks what a caller asks of a reply's form: tools to call, or a schema to follow."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from omni_pipeline.errors import OmniError
from omni_pipeline.events import Tool
from omni_pipeline.inputs import Form
from omni_pipeline.llm.grammar import check_schema

_NAME = re.compile(r"[\w.:-]{1,128}")


def checked_form(
    tools: Sequence[Tool], choice: str | Tool, parallel_calls: bool, json_schema: Mapping[str, Any] | None
) -> Form:
    if not isinstance(tools, Sequence) or not all(isinstance(tool, Tool) for tool in tools):
        raise OmniError("tools should be a list of Tool")
    for number, tool in enumerate(tools):
        check_tool(tool, tools[:number])
    if json_schema is not None:
        check_schema(json_schema, "json_schema")
    if choice == "none":  # a model that is shown tools writes calls, even where they are not taken for calls
        return Form(schema=json_schema)
    if choice == "auto":
        return Form(tuple(tools), tuple(tools), parallel=parallel_calls, schema=json_schema)
    if choice == "required" and tools:
        return Form(tuple(tools), tuple(tools), must_call=True, parallel=parallel_calls)
    if isinstance(choice, Tool) and choice in tools:
        return Form(tuple(tools), (choice,), must_call=True)
    raise OmniError(f"tool_choice should be auto, none, or with tools, required or one of them; not {choice!r}")


def check_tool(tool: Tool, others: Sequence[Tool] = (), *, strict: bool = False) -> None:
    """With `strict`, its parameters may hold no keyword that cannot be enforced."""
    if not isinstance(tool.name, str) or not _NAME.fullmatch(tool.name):
        raise OmniError(f"a tool's name should be 1 to 128 letters, digits and _ . : -, not {tool.name!r}")
    if any(other.name == tool.name for other in others):
        raise OmniError(f"two tools are named {tool.name}")
    what = f"the parameters of {tool.name}"
    check_schema(tool.parameters, what, strict=strict)
    if tool.parameters.get("type", "object") != "object":
        raise OmniError(f"{what} should be of the type object")
    check_schema(arguments_schema(tool), what)


def arguments_schema(tool: Tool) -> dict[str, Any]:
    """Its parameters as an object. A plain list of them is closed, since small models invent more."""
    schema = {**tool.parameters, "type": "object"}
    open_ended = schema.keys() & {"$ref", "allOf", "anyOf", "oneOf", "patternProperties", "minProperties"}
    required, properties = schema.get("required") or (), schema.get("properties") or {}
    if not open_ended and all(name in properties for name in required):
        schema.setdefault("additionalProperties", False)
    return schema
