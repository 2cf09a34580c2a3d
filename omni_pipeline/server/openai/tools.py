"""Functions, and the choice among them, as OpenAI's clients send them. Chat nests what Realtime has flat."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

from pydantic import Field, model_validator

from omni_pipeline import Tool
from omni_pipeline.llm.form import check_tool
from omni_pipeline.server.openai.errors import ApiError, blaming, missing
from omni_pipeline.server.wire import Json, Wire, field_at

MOST_TOOLS = 128


class Function(Wire):
    type: Literal["function"] = "function"
    name: str | None = field_at("function.name", "name")
    description: str | None = field_at("function.description", "description")
    parameters: Json | None = field_at("function.parameters", "parameters")
    strict: bool | None = field_at("function.strict", "strict")

    def read(self, path: str, others: Sequence[Tool]) -> Tool:
        """`path` leads to its name and parameters."""
        if self.name is None:
            raise missing(f"{path}.name")
        tool = Tool(self.name, self.description or "", self.parameters or {})
        with blaming(f"{path}.name"):
            check_tool(Tool(self.name), others)
        with blaming(f"{path}.parameters", "invalid_function_parameters"):
            check_tool(tool, strict=bool(self.strict))
        return tool


class AllowedTools(Wire):
    mode: Literal["auto", "required"]
    tools: list[Function] = Field(max_length=MOST_TOOLS)


class ToolChoice(Wire):
    type: Literal["auto", "none", "required", "function", "allowed_tools"]
    name: str | None = field_at("function.name", "name")
    allowed_tools: AllowedTools | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_word(cls, choice: object) -> object:
        if choice in ("auto", "none", "required"):
            return {"type": choice}
        if isinstance(choice, str):
            raise ValueError("should be auto, none, required or a function")
        return choice

    def describe(self) -> str | Json:
        if self.type in ("function", "allowed_tools"):
            return self.model_dump(exclude_none=True)
        return self.type


def tool_arguments(tools: Sequence[Tool], choice: ToolChoice | None, parallel: bool | None) -> dict[str, Any]:
    """Those of `Chat.ask`."""
    chosen: str | Tool | None = choice.type if choice else "auto"
    if choice and choice.type == "function":
        chosen = _named(tools, choice.name)
    elif choice and choice.type == "allowed_tools":
        if choice.allowed_tools is None:
            raise missing("tool_choice.allowed_tools")
        allowed = [_named(tools, each.name) for each in choice.allowed_tools.tools]
        tools = [tool for tool in tools if tool in allowed]
        chosen = choice.allowed_tools.mode
    if chosen == "required" and not tools:
        raise ApiError("tool_choice is required, but there are no tools", "invalid_value", "tool_choice")
    return {"tools": tools, "tool_choice": chosen, "parallel_calls": parallel is not False}


def _named(tools: Sequence[Tool], name: str | None) -> Tool:
    if name is None:
        raise ApiError("tool_choice lacks its function's name", "missing_required_parameter", "tool_choice")
    for tool in tools:
        if tool.name == name:
            return tool
    raise ApiError(f"tool_choice names {name}, which is not in tools", "invalid_value", "tool_choice")
