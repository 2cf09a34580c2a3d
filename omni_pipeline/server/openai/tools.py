"""Functions, and the choice among them, as OpenAI's clients send them. Chat nests what Realtime has flat."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

from pydantic import model_validator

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


class ToolChoice(Wire):
    type: Literal["auto", "none", "required", "function"]
    name: str | None = field_at("function.name", "name")

    @model_validator(mode="before")
    @classmethod
    def _from_word(cls, choice: object) -> object:
        if choice in ("auto", "none", "required"):
            return {"type": choice}
        if isinstance(choice, str):
            raise ValueError("should be auto, none, required or a function")
        return choice

    def describe(self) -> str | Json:
        return self.model_dump() if self.type == "function" else self.type


def tool_arguments(tools: Sequence[Tool], choice: ToolChoice | None, parallel: bool | None) -> dict[str, Any]:
    """Those of `Chat.ask`."""
    chosen: str | Tool | None = choice.type if choice else "auto"
    if choice and choice.type == "function":
        chosen = next((tool for tool in tools if tool.name == choice.name), None)
        if chosen is None:
            raise ApiError(f"tool_choice names {choice.name}, which is not in tools", "invalid_value", "tool_choice")
    if chosen == "required" and not tools:
        raise ApiError("tool_choice is required, but there are no tools", "invalid_value", "tool_choice")
    return {"tools": tools, "tool_choice": chosen, "parallel_calls": parallel is not False}
