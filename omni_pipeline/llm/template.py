"""The Jinja chat template in a model's own file, and what trying it out shows about the model."""

from __future__ import annotations

import json
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import NoReturn

import jinja2
import jinja2.sandbox

from omni_pipeline.errors import OmniError, TemplateError
from omni_pipeline.events import Tool
from omni_pipeline.llm.calls import CallFormat
from omni_pipeline.llm.tool_prompt import as_function
from omni_pipeline.weights.model_file import ModelFile

_KEY = "tokenizer.chat_template"
_FOR_TRAINING = re.compile(r"(\{%-?\s*)(end)?generation(\s*-?%\})")  # a tag of transformers that prints nothing
_TRIAL_TEXT = "a message on trial"
# For each role, a short conversation, and the place of that role's message in it. The others depend on the user's.
_TRIALS = {"user": (["user"], 0), "system": (["system", "user"], 0), "assistant": (["user", "assistant", "user"], 1)}
_TRIAL_TOOL = Tool("tool_on_trial", "A tool on trial", {"type": "object", "properties": {"key": {"type": "string"}}})
_TRIAL_ARGUMENTS = '{"key": "value"}'
_EMPTY_THOUGHT = re.compile(r"<think>\s*</think>\s*")


def has_template(file: ModelFile) -> bool:
    return isinstance(file.meta.get(_KEY), str)


def call_id(number: int) -> str:
    """Nine letters and digits, since Mistral's templates take nothing else."""
    return f"call{number:05}"


class ChatTemplate:
    """The template is a program from the model's maker, so it runs in Jinja's sandbox."""

    def __init__(self, file: ModelFile) -> None:
        source = file.meta.get(_KEY)
        if not isinstance(source, str):
            raise file.error(f"it has no chat template ({_KEY}); use the model's instruction-tuned version")
        self._source = source
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
        try:
            source = _FOR_TRAINING.sub(r"\1\2with\3", source)
            self._template = environment.from_string(
                source, {"raise_exception": _refuse, "strftime_now": time.strftime}
            )
        except jinja2.TemplateError as error:
            raise file.error(f"its chat template is not valid Jinja: {error}") from None
        self._roles_with_parts: set[str] = set()
        for role in _TRIALS:
            if not self._shows(role, _TRIAL_TEXT) and self._shows(role, _as_parts(_TRIAL_TEXT)):
                self._roles_with_parts.add(role)

    def mentions(self, text: str) -> bool:
        return text in self._source

    @cached_property
    def takes_system(self) -> bool:
        return "system" in self._roles_with_parts or self._shows("system", _TRIAL_TEXT)

    @cached_property
    def call_format(self) -> CallFormat | None:
        """How it writes calls, if it lists tools and writes each call as a name and then JSON."""
        name = _TRIAL_TOOL.name
        call = f"{name}(.*?){re.escape(_TRIAL_ARGUMENTS)}"
        one = re.fullmatch(rf"\s*(\S.*?){call}(.*)", self._trial_calls(1, self._takes_objects), re.DOTALL)
        if one is None:
            return None
        two = re.search(f"{call}(.*?){call}", self._trial_calls(2, self._takes_objects), re.DOTALL)
        return CallFormat(first=one[1], middle=one[2], between=two[2] if two else None, last=one[3])

    def describe_tools(self, tools: Sequence[Tool]) -> str:
        """What the tools add to the end of a system message in ChatML."""
        messages = [self.message("system", _TRIAL_TEXT), self.message("user", "Hello")]
        prompt = self.render(messages=messages, tools=[as_function(tool) for tool in tools])
        return prompt.partition(_TRIAL_TEXT)[2].partition("<|im_end|>")[0].strip()

    def call(self, number: int, name: str, arguments: str) -> dict[str, object]:
        """A call in the form that this template reads: its arguments are an object, or JSON text."""
        return _call(number, name, arguments, self._takes_objects)

    def message(self, role: str, text: str) -> dict[str, object]:
        """A message in the form that this template reads: its content is a string, or a list of parts."""
        return {"role": role, "content": _as_parts(text) if role in self._roles_with_parts else text}

    def render(self, **values: object) -> str:
        try:
            return self._template.render({"add_generation_prompt": True} | values)
        except (jinja2.TemplateError, TypeError) as error:
            raise TemplateError(f"the model's chat template refuses these messages: {error}") from None

    @cached_property
    def _takes_objects(self) -> bool:
        return _TRIAL_ARGUMENTS in self._trial_calls(1, as_object=True)

    def _trial_calls(self, count: int, as_object: bool) -> str:
        """What it writes for so many calls, from where the words of a reply would begin. Empty if it cannot."""

        def render(reply: dict[str, object]) -> str:
            messages, tools = [self.message("user", "Hello"), reply], [as_function(_TRIAL_TOOL)]
            text = self.render(messages=messages, tools=tools, bos_token="", eos_token="", add_generation_prompt=False)
            return _EMPTY_THOUGHT.sub("", text)

        calls = [_call(number, _TRIAL_TOOL.name, _TRIAL_ARGUMENTS, as_object) for number in range(count)]
        try:
            before = render(self.message("assistant", _TRIAL_TEXT)).partition(_TRIAL_TEXT)[0].rstrip()
            called = render(self.message("assistant", "") | {"tool_calls": calls})
        except OmniError:
            return ""
        return called[len(before) :] if _TRIAL_TOOL.name in before and called.startswith(before) else ""

    def _shows(self, role: str, content: object) -> bool:
        """Whether the text reaches the prompt, when a message of `role` has this content."""
        roles, place = _TRIALS[role]
        messages = [self.message(each, "Hello") for each in roles]
        messages[place]["content"] = content
        try:
            return _TRIAL_TEXT in self.render(messages=messages, bos_token="", eos_token="")
        except OmniError:
            return False


def _call(number: int, name: str, arguments: str, as_object: bool) -> dict[str, object]:
    function = {"name": name, "arguments": arguments}
    if as_object:
        with suppress(ValueError):  # a client may send back any text
            function["arguments"] = json.loads(arguments)
    return {"id": call_id(number), "type": "function", "function": function}


def _as_parts(text: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text}]


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
