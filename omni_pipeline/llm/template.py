"""A prompt laid out by the Jinja chat template in a model's own file."""

from __future__ import annotations

import json
import re
import time
from collections.abc import Sequence
from typing import NoReturn

import jinja2
import jinja2.sandbox

from omni_pipeline.errors import OmniError, TemplateError
from omni_pipeline.inputs import Request
from omni_pipeline.llm.decoder import Position
from omni_pipeline.llm.layout import END_THINK, THINK, Entry, Layout
from omni_pipeline.llm.tokenizer import TemplateTokenizer
from omni_pipeline.weights.model_file import ModelFile

_KEY = "tokenizer.chat_template"
_BREAK = "\ufdd0"  # no character of Unicode. It splits a control token's name where a message spells one
_FOR_TRAINING = re.compile(r"(\{%-?\s*)(end)?generation(\s*-?%\})")  # a tag of transformers that prints nothing
_TRIAL_TEXT = "a message on trial"
# For each role, a short conversation, and the place of that role's message in it. The others depend on the user's.
_TRIALS = {"user": (["user"], 0), "system": (["system", "user"], 0), "assistant": (["user", "assistant", "user"], 1)}


class ChatTemplate:
    """The template is a program from the model's maker, so it runs in Jinja's sandbox."""

    def __init__(self, file: ModelFile) -> None:
        source = file.meta.get(_KEY)
        if not isinstance(source, str):
            raise file.error(f"it has no chat template ({_KEY}); use the model's instruction-tuned version")
        self.thinks = THINK in source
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

    def message(self, role: str, text: str) -> dict[str, object]:
        """A message in the form that this template reads: its content is a string, or a list of parts."""
        return {"role": role, "content": _as_parts(text) if role in self._roles_with_parts else text}

    def render(self, **values: object) -> str:
        try:
            return self._template.render(values, add_generation_prompt=True)
        except (jinja2.TemplateError, TypeError) as error:
            raise TemplateError(f"the model's chat template refuses these messages: {error}") from None

    def _shows(self, role: str, content: object) -> bool:
        """Whether the text reaches the prompt, when a message of `role` has this content."""
        roles, place = _TRIALS[role]
        messages = [self.message(each, "Hello") for each in roles]
        messages[place]["content"] = content
        try:
            return _TRIAL_TEXT in self.render(messages=messages, bos_token="", eos_token="")
        except OmniError:
            return False


def _as_parts(text: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text}]


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


class TemplateLayout(Layout):
    def __init__(self, tokenizer: TemplateTokenizer, template: ChatTemplate, instruction: str) -> None:
        self.stops = tokenizer.stops
        self.piece = tokenizer.piece
        self._tokenizer = tokenizer
        self._template = template
        self._instruction = instruction
        names = [re.escape(name) for name in tokenizer.control_names if len(name) > 1]
        self._controls = re.compile("|".join(names) or "(?!)")

    def prompt(self, history: Sequence[Entry], request: Request) -> list[Position]:
        tokenizer = self._tokenizer
        if self._instruction and history[0].role != "system":
            history = [Entry("system", [[self._instruction]]), *history]
        text = self._template.render(
            messages=[self._template.message(entry.role, self._plain(entry)) for entry in history],
            bos_token=tokenizer.name(tokenizer.bos),
            eos_token=tokenizer.name(tokenizer.eos),
            enable_thinking=request.thinking,
        )
        if self._template.thinks:
            text = _with_thought(text, request.thinking)
        tokens: list[Position] = [token for part in text.split(_BREAK) for token in tokenizer.markup(part)]
        if tokenizer.wants_bos and tokens[:1] != [tokenizer.bos]:
            tokens.insert(0, tokenizer.bos)
        return tokens

    def markup(self, text: str) -> list[int]:
        return self._tokenizer.markup(text)

    def _plain(self, entry: Entry) -> str:
        """The message's text, with a break after the first character of each control token's name."""
        text = "".join(map(str, entry.joined()))
        return self._controls.sub(lambda name: name[0][0] + _BREAK + name[0][1:], text)


def _with_thought(prompt: str, thinking: bool) -> str:
    """Templates differ in whether they open a thought, close an empty one, or leave both to the model."""
    bare = re.sub(rf"{THINK}\s*({END_THINK}\s*)?$", "", prompt)
    if thinking:
        return f"{bare}{THINK}\n"
    return prompt if prompt.rstrip().endswith(END_THINK) else f"{bare}{THINK}\n\n{END_THINK}\n\n"
